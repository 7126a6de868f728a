/* Gathers the code that a plain server never runs. The kernel maps 64 KiB around each page that is used,
   so code that lies among the rest becomes resident with it. */
SECTIONS {
    .text.optional : {
        *(.text.*saphyr* .text.*granit* .text.*annotate_snippets* .text.*kube*config*)
        *(.text.*kube* .text.*k8s_openapi* .text.*tower* .text.*hyper_util*)
        *(.text.*_ZN2h2* .text.*$h2..*)
        *(.text.*rustls* .text.*webpki* .text.*_ZN4ring*)
        *libring-*.rlib:*(.text .text.*)
        *(.text.*serde*)
        *(.text.*netlink* .text.*nftables* .text.*setup_node*)
        *(.text.*_ZN3aya* .text.*aya_obj* .text.*$aya..* .text.*4pods* .text.*$sidecar_dns..pods* .text.*etherparse*)
        *(.text.*hickory* .text.*data_encoding* .text.*zone4file* .text.*template* .text.*regex_lite*)
        *(.text.*cli6remote* .text.*cli..remote* .text.*admin5watch* .text.*admin..watch*)
        *(.text.*gimli* .text.*rustc_demangle* .text.*miniz_oxide*)
    }
} INSERT AFTER .text;
