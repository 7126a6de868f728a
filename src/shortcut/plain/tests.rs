use super::*;
use crate::testing::name;

fn verdict(text: &str) -> Result<u64, (u32, String)> {
    let reading = read(text, "map", &Zones::from_iter([name("cluster.local")]));
    reading.verdict.map(|it| it.denials_last.as_secs()).map_err(|it| (it.at.line, it.message))
}

/// The option is on line 3, the directive on line 5, and what follows the block on line 8.
fn corefile(option: &str, directive: &str, after: &str) -> String {
    format!(
        ".:53 {{\nkubernetes cluster.local in-addr.arpa {{\n{option}\n}}\n{directive}\nreload\n}}\n{after}\n"
    )
}

#[track_caller]
fn assert_line(text: &str, line: Option<u32>) {
    let found = verdict(text);
    assert_eq!(found.as_ref().err().map(|it| it.0), line, "{found:?} for\n{text}");
}

#[test]
fn options_of_kubernetes() {
    for option in [
        "pods verified",
        "ttl 30",
        "namespaces a b",
        "fallthrough in-addr.arpa ip6.arpa",
        "multicluster clusterset.local",
    ] {
        assert_line(&corefile(option, "", ""), None);
    }
    for option in [
        "fallthrough",
        "fallthrough .",
        "fallthrough local",
        "fallthrough a.svc.Cluster.Local.",
        "fallthrough {$ZONE}",
        "ignore empty_service",
        "namespace_labels a=b",
        "labels a=b",
        "multicluster cluster.local",
        "kubeconfig other",
        "endpoint https://192.0.2.1",
        "ttl {$TTL}",
        "{$OPTION}",
        "novel",
    ] {
        assert_line(&corefile(option, "", ""), Some(3));
    }
}

#[test]
fn directives() {
    for directive in [
        "hosts /etc/hosts k8s.local",
        "file db example.org",
        "template IN A example.org",
        "k8s_external example.org",
        "rewrite name a.example b.shop.svc.cluster.local",
        "rewrite stop name exact a.example b.example",
        "forward . {$UPSTREAM}",
        "cache 30 { prefetch 2 }",
        "log . \"{remote} {name}\"",
    ] {
        assert_line(&corefile("", directive, ""), None);
    }
    for directive in [
        "hosts",
        "hosts /etc/hosts",
        "hosts cluster.example",
        "hosts /etc/hosts local",
        "hosts f a.cluster.local",
        "hosts f {%ZONE%}",
        "hosts f cluster.local:53",
        "file db",
        "template IN A",
        "template ANY ANY svc.cluster.local",
        "k8s_external",
        "rewrite",
        "rewrite name a.cluster.local b.example",
        "rewrite name suffix .example .test",
        "rewrite name regex (.*) {1}",
        "rewrite name {$FROM} b.example",
        "rewrite type AAAA A",
        "autopath @kubernetes",
        "view a",
        "acl",
        "local",
        "dnssec",
        "cache { serve_stale }",
        "cache { keepttl }",
        "{$DIRECTIVE}",
        "novel",
        "import custom/*.override",
        "import /etc/hostname",
        "log \"}\"",
        "lo\rg",
    ] {
        assert_line(&corefile("", directive, ""), Some(5));
    }
}

#[test]
fn other_blocks() {
    for after in [
        "example.org:53 { whoami }",
        "10.0.0.0/8 2001:db8::/32 { whoami }",
        "(unused) { hosts }",
        "xcluster.local { hosts }",
    ] {
        assert_line(&corefile("", "", after), None);
    }
    for after in [
        "legacy.cluster.local:53 { forward . 192.0.2.1 }",
        "a.example, dns://SVC.cluster.local.:54 { whoami }",
        "local:53 { forward . 192.0.2.1 }",
        ".:5353 { forward . 192.0.2.1 }",
        "tls://.:53 { whoami }",
        "{$ZONE}:53 { whoami }",
        "cluster.local { kubernetes cluster.local b.cluster.local }",
        "local:53 { kubernetes }",
        "import *.server",
        "example.org { import more }",
        "example.org {",
    ] {
        assert_line(&corefile("", "", after), Some(8));
    }
}

#[test]
fn a_block_for_the_zone_hides_one_for_its_parent_on_the_same_listener() {
    let text = |own: &str, key: &str| {
        format!("cluster.local:53 {{\nkubernetes\nreload\n{own}\n}}\n{key} {{\nhosts\n}}")
    };
    assert_line(&text("", ".:53"), None);
    assert_line(&text("", ".:54"), Some(7));
    assert_line(&text("bind 192.0.2.1", ".:53"), Some(7));
    assert_line(&text("view a", ".:53"), Some(4));
}

#[test]
fn snippets_are_judged_where_they_are_imported() {
    let text =
        |directive| format!("(more) {{\n{directive}\n}}\n{}", corefile("", "import more", ""));
    assert_line(&text("errors"), None);
    assert_line(&text("hosts"), Some(2));
    assert_line(&text("import more"), Some(2));
}

#[test]
fn whole_files() {
    let huge = corefile("", "", &"#".repeat(MAX_SIZE));
    for (text, cause) in [
        ("", "no block serves cluster.local"),
        ("example.org {\nreload\n}", "no block serves cluster.local"),
        (".:53 {\nkubernetes cluster.local\n}", "without `reload`"),
        (&huge, "more than 64 KiB"),
        (&". ".repeat(20_000), "too many blocks"),
        (&"10.0.0.0/9 ".repeat(5000), "past the limit"),
        (
            &format!(
                "cluster.local {}{{\n{}}}",
                "10.0.0.0/9 ".repeat(100),
                "kubernetes\n".repeat(4000)
            ),
            "past the limit",
        ),
    ] {
        assert!(verdict(text).is_err_and(|it| it.1.contains(cause)), "{cause}");
    }
    assert_line(&corefile("", "", "").replace('\n', "\r\n"), None);
}

#[test]
fn how_long_coredns_repeats_a_denial() {
    for (option, directive, seconds) in [
        ("ttl 30", "", 0),
        ("", "cache 30", 5),
        ("ttl 30", "cache 30", 30),
        ("ttl 30", "cache { denial 99 90 60 }", 60),
        ("ttl 30", "cache { disable denial cluster.local }", 0),
        ("ttl 30", "cache { disable denial svc.cluster.local }", 30),
    ] {
        assert_eq!(verdict(&corefile(option, directive, "")), Ok(seconds), "{option} {directive}");
    }
}

/// Each has the directives and options that the distribution ships.
#[test]
fn distributions() {
    let corefile = |port: u16, options: &str, directives: &str, after: &str| {
        let options = format!("fallthrough ip6.arpa in-addr.arpa; pods insecure; {options}");
        let block = format!(
            "{directives}; kubernetes cluster.local. ip6.arpa in-addr.arpa {{; {options}; }}"
        );
        format!(".:{port} {{ {block}; reload; ready; errors; health {{ lameduck 5s }}; prometheus :9153; }}; {after}").replace(';', "\n")
    };
    let usual = |more: &str| {
        format!("{more}; loadbalance; loop; forward . /etc/resolv.conf {{ max_concurrent 1000 }}")
    };
    let kubeadm = "cache 30 {; disable denial cluster.local; disable success cluster.local; }";
    let kops = "cache 30; dns64; hosts /rootfs/etc/hosts k8s.local {; fallthrough; ttl 30; }";
    let k3s = "hosts /etc/coredns/NodeHosts {; fallthrough; reload 15s; ttl 60; }; cache 30";
    let aks = "import custom/*.override; cache 30; template ANY ANY reddog.microsoft.com { rcode NXDOMAIN }";
    let openshift = "cache 900 { denial 9984 30 }; log . { class error }; bufsize 512; forward . /etc/resolv.conf { policy sequential }";
    for (distribution, text, expected) in [
        ("kubeadm", corefile(53, "ttl 30", &usual("cache 30"), ""), Ok(30)),
        ("kubeadm, with no cache for the zone", corefile(53, "ttl 30", &usual(kubeadm), ""), Ok(0)),
        ("kOps", corefile(53, "ttl 30", &usual(kops), ""), Ok(30)),
        ("EKS", corefile(53, "", &usual("cache 30"), ""), Ok(5)),
        (
            "RKE2",
            corefile(53, "ttl 30", &usual("cache 30"), "")
                .replace("cluster.local.", "cluster.local cluster.local"),
            Ok(30),
        ),
        ("OpenShift", corefile(5353, "", openshift, "hostname.bind:5353 { chaos }"), Ok(5)),
        ("k3s", corefile(53, "", &usual(k3s), ""), Err("`hosts`")),
        (
            "k3s, with imports",
            corefile(53, "", &usual(k3s), "import /etc/coredns/custom/*.server"),
            Err("`import`"),
        ),
        ("AKS", corefile(53, "ttl 30", &usual(aks), "import custom/*.server"), Err("`import`")),
    ] {
        let found = verdict(&text);
        let found = found.as_ref().copied().map_err(|it| it.1.split(' ').next().unwrap());
        assert_eq!(found, expected, "{distribution}");
    }
}
