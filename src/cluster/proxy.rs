//! Proxies, chosen as kubectl chooses them.

use std::env;
use std::net::IpAddr;

use hyper::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::{BoxError, Service};

use super::url::{host, port};

/// Reaches a server's address or a proxy.
pub type Connector = HttpsConnector<HttpConnector>;
/// Plain TCP, unless it leads to an `https://` proxy.
pub type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;

/// The proxy that `$HTTPS_PROXY` and `$NO_PROXY` give for `server`.
pub fn from_environment(server: &Uri) -> Option<Uri> {
    let variable = |names: [&str; 2]| names.iter().flat_map(env::var).find(|it| !it.is_empty());
    let proxy = variable(["HTTPS_PROXY", "https_proxy"])?;
    let exceptions = variable(["NO_PROXY", "no_proxy"]).unwrap_or_default();
    proxy.parse().ok().filter(|_| is_proxied(server, &exceptions))
}

fn is_proxied(server: &Uri, exceptions: &str) -> bool {
    let (host, port) = (host(server), format!(":{}", port(server)));
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if is_loopback || exceptions.split(',').any(|entry| entry.trim() == "*") {
        return false;
    }
    // hyper knows neither ports nor `*.`, and takes `.example` to cover `example` itself.
    let entries = exceptions.split(',').map(str::trim);
    let entries = entries.map(|it| it.strip_suffix(&port).unwrap_or(it));
    let entries = entries.map(|it| it.trim_matches(['*', '[', ']']));
    let entries: Vec<_> = entries.filter(|it| it.strip_prefix('.') != Some(host)).collect();
    Matcher::builder().https("proxy").no(entries.join(",")).build().intercept(server).is_some()
}

/// A tunnel to `server`. `connector` reaches the proxy.
pub async fn connect(proxy: &Uri, server: &Uri, connector: Connector) -> Result<Socket, BoxError> {
    const UNSUPPORTED: &str = "only http://, https:// and socks5:// proxies are supported";
    let proxy = Matcher::builder().all(proxy.to_string()).build().intercept(server);
    let proxy = proxy.ok_or(UNSUPPORTED)?;
    let url = proxy.uri();
    let target = format!("https://{}:{}", server.host().unwrap_or_default(), port(server));
    match url.scheme_str() {
        Some("http" | "https") => {
            let mut tunnel = Tunnel::new(url.clone(), connector);
            if let Some(password) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(password.clone());
            }
            Ok(tunnel.call(target.parse()?).await?)
        }
        Some("socks5" | "socks5h") => {
            let (host, port) = (url.host().unwrap_or_default(), url.port_u16().unwrap_or(1080));
            let mut socks = SocksV5::new(format!("http://{host}:{port}").parse()?, connector);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            socks.call(target.parse()?).await.map_err(|error| error.to_string().into())
        }
        _ => Err(UNSUPPORTED.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_read_as_in_go() {
        for (server, exceptions, expected) in [
            ("api.example", "", true),
            ("api.example", "localhost,,bad entry,10.0.0.0/99", true),
            ("api.example", ",bad entry, example", false),
            ("api.example", "*.example", false),
            ("API.example", "api.EXAMPLE", false),
            ("api.example", ".api.example", true),
            ("api.example", "api.example:443", false),
            ("api.example", "api.example:6443", true),
            ("192.0.2.1", "other,*", false),
            ("192.0.2.1", "192.0.2.0/24", false),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", false),
            ("localhost:6443", "", false),
            ("127.0.0.2", "", false),
            ("[::1]", "", false),
        ] {
            let url = format!("https://{server}").parse().unwrap();
            assert_eq!(is_proxied(&url, exceptions), expected, "{server} with {exceptions:?}");
        }
    }
}
