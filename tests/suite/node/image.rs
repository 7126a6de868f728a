//! What the Dockerfile builds.

use std::path::Path;

use testbed::node;
use testbed::process::{command, run};

use super::world::{IMAGE, build_image};

#[test]
#[ignore = "needs root namespaces cargo cc clang buildah setcap getcap"]
fn is_small_static_and_not_root() {
    node::isolated(|| {
        let store = build_image();
        let format = "{{.OCIv1.Config.User}}";
        let user =
            run(store.buildah().args(["inspect", "--type=image", "--format", format, IMAGE]));
        assert_eq!(user.trim(), "65532:65532");

        let container = run(store.buildah().args(["from", "--pull-never", IMAGE]));
        let root = run(store.buildah().args(["mount", container.trim()]));
        let root = Path::new(root.trim());
        let files = run(command("find").arg(root).args(["!", "-type", "d", "-printf", "%P %s\n"]));
        let capabilities = run(command("getcap").arg(root.join("sidecar-dns")));
        let version = command("chroot").arg(root).args(["/sidecar-dns", "-version"]).output();
        run(store.buildah().args(["rm", container.trim()]));

        let (mut names, sizes): (Vec<_>, Vec<_>) =
            files.lines().filter_map(|line| line.split_once(' ')).unzip();
        names.sort_unstable();
        assert_eq!(names, ["etc/ssl/certs/ca-certificates.crt", "sidecar-dns"]);
        let size: u64 = sizes.iter().map(|size| size.parse::<u64>().unwrap()).sum();
        assert!(size < 17_000_000, "{files}");
        let permitted = "cap_dac_override,cap_net_bind_service,cap_net_admin,cap_net_raw,cap_sys_admin,cap_bpf=p\n";
        assert!(capabilities.ends_with(permitted), "{capabilities}");
        let version = version.unwrap();
        let text = String::from_utf8_lossy(&version.stdout);
        assert!(text.contains(env!("CARGO_PKG_VERSION")), "{version:?}");
    });
}
