//! Load over TCP.

use std::io::{self, BufReader, Write};
use std::net::TcpStream;
use std::time::Instant;

use rustix::net::sockopt::set_tcp_quickack;
use testbed::dns::{frame, read_frame};

use super::{Client, Outcome, TIMEOUT};

#[derive(Clone, Copy, Debug)]
pub struct Connections {
    /// Queries written at once, before their replies are read.
    pub depth: usize,
    /// Queries on one connection.
    pub lifetime: usize,
}

impl Client {
    /// What a failed connection left unanswered is lost.
    pub fn tcp(&mut self, connections: Connections, is_over: impl Fn(u64) -> bool) -> Outcome {
        let mut outcome = Outcome::default();
        let start = Instant::now();
        while !is_over(outcome.sent) {
            let mut stream = None;
            let mut left = connections.lifetime;
            while left > 0 && !is_over(outcome.sent) {
                let depth = connections.depth.min(left);
                left -= depth;
                if self.exchange(&mut stream, depth, &mut outcome).is_err() {
                    break;
                }
            }
        }
        outcome.elapsed = start.elapsed();
        outcome
    }

    /// The first exchange on a connection opens it, and its latency includes that.
    fn exchange(
        &mut self,
        stream: &mut Option<BufReader<TcpStream>>,
        depth: usize,
        outcome: &mut Outcome,
    ) -> io::Result<()> {
        let (mut pending, mut frames, mut buffer) = (Vec::new(), Vec::new(), [0; _]);
        for id in 0..depth {
            let question = self.next_question();
            let length = question.write(id as u16, &mut buffer);
            frames.extend(frame(&buffer[..length]));
            pending.push(Some(question));
        }
        outcome.sent += depth as u64;

        let start = Instant::now();
        let stream = match stream {
            Some(stream) => stream,
            None => stream.insert(BufReader::new(self.connect()?)),
        };
        stream.get_mut().write_all(&frames)?;
        for read in 0..depth {
            if read > 0 && stream.buffer().is_empty() {
                // A server that leaves Nagle's algorithm on would wait 40 ms for our delayed ACK.
                set_tcp_quickack(stream.get_ref(), true)?;
            }
            let reply = read_frame(stream)?;
            let id = reply.first_chunk().map(|id| usize::from(u16::from_be_bytes(*id)));
            let verdict = match id.and_then(|id| pending.get_mut(id)?.take()) {
                Some(question) => question.check(&reply, self.expected),
                None => Err(format!("a stray ID: {reply:02x?}")),
            };
            outcome.count(verdict, start.elapsed());
        }
        Ok(())
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(self.server)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(stream)
    }
}
