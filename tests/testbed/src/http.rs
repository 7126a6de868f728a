//! Just enough HTTP for probes and metrics.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::wait::PATIENCE;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Response {
    pub(crate) fn parse(text: &str) -> io::Result<Self> {
        let parsed = text.split_once("\r\n\r\n").and_then(|(head, body)| {
            let status = head.split(' ').nth(1)?.parse().ok()?;
            Some(Self { status, body: body.to_owned() })
        });
        parsed.ok_or_else(|| io::Error::other(format!("not HTTP: {text:?}")))
    }
}

pub fn try_get(server: SocketAddr, path: &str) -> io::Result<Response> {
    let mut stream = TcpStream::connect(server)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    Response::parse(&text)
}

#[track_caller]
pub fn get(server: SocketAddr, path: &str) -> Response {
    try_get(server, path).expect("an HTTP response")
}

/// The sum of a metric's samples whose labels contain each of `labels`, such as `type="A"`.
#[track_caller]
pub fn metric(server: SocketAddr, name: &str, labels: &[&str]) -> f64 {
    let page = get(server, "/metrics").body;
    page.lines()
        .filter(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(['{', ' '])))
        .filter(|line| labels.iter().all(|label| line.contains(label)))
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum()
}
