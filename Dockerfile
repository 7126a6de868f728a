# Any image with Rust on Debian 12 or later will do. The binary is built for the builder's own
# architecture, so `--platform linux/arm64` needs an arm64 machine or emulation.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
ARG TARGETARCH
RUN (command -v setcap && command -v clang) \
    || (apt-get update && apt-get install -y --no-install-recommends clang libcap2-bin linux-libc-dev)
WORKDIR /build
COPY . .
# The cache mounts keep the dependencies' downloads and builds. Cargo judges freshness by time, and
# the cache may be newer than this checkout: hence `touch`. Naming the target keeps the static
# linking away from procedural macros. Packed relocations save 0.3 MB, and need glibc 2.36.
# src/cli/privilege.rs explains the capabilities.
RUN --mount=type=cache,id=sidecar-dns-registry-${TARGETARCH},target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,id=sidecar-dns-target-${TARGETARCH},target=/build/target,sharing=locked \
    target=$(rustc --print host-tuple) \
    && find build.rs src -type f -exec touch {} + \
    && RUSTFLAGS="-C target-feature=+crt-static" \
        cargo rustc --release --locked --package sidecar-dns --bin sidecar-dns --features kernel-cache \
        --target "$target" -- -C link-arg=-Wl,-z,pack-relative-relocs \
    && cp "target/$target/release/sidecar-dns" /sidecar-dns \
    && setcap cap_dac_override,cap_net_bind_service,cap_net_admin,cap_net_raw,cap_sys_admin,cap_bpf=p /sidecar-dns \
    && mkdir -p /image/etc/ssl/certs \
    && cp /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ \
    && mkdir -m 1777 /image/tmp \
    && mv /sidecar-dns /image/

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/sidecar-dns"]
