//! Real connections, to an upstream that answers each one's queries in turn.

use testbed::dns;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// Gives the milliseconds until the answer, for a name and its connection's number.
type Script = fn(&str, usize) -> u64;

const NEVER: u64 = 60_000;

async fn block_over_tcp(script: Script) -> Block {
    let listener = TcpListener::bind(testbed::net::unique_address()).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        for number in 0.. {
            tokio::spawn(serve_in_turn(listener.accept().await.unwrap().0, number, script));
        }
    });
    // tokio moves a paused clock to the next timer whenever it polls for I/O. This keeps each such step small.
    tokio::spawn(async {
        loop {
            pause(1).await;
        }
    });
    Block::dialing(&address, "force_tcp", transport::over_sockets(None))
}

async fn serve_in_turn(mut stream: TcpStream, number: usize, script: Script) {
    while let Ok(length) = stream.read_u16().await {
        let mut packet = vec![0; length.into()];
        stream.read_exact(&mut packet).await.unwrap();
        let query = dns::decode(&packet);
        pause(script(&query.queries[0].name.to_string(), number)).await;
        let _ = stream.write_all(&dns::frame(&dns::encode(&query.into_response()))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_query_waits_behind_a_slow_or_dead_one() {
    let block = block_over_tcp(|name, _| match name.as_bytes() {
        [b's', ..] => 300,
        [b'd', ..] => NEVER,
        _ => 0,
    })
    .await;
    let staggered = (0..90).map(async |number| {
        let kind = ["slow", "dead", "instant"][number as usize % 3];
        block.ask_after(number * 20, &format!("{kind}{number}"), PLAIN).await
    });
    assert_eq!(join_all(staggered).await, [(From(0), 3), (Failed, 50), (From(0), 0)].repeat(30));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_has_gone_mute_costs_one_resend() {
    let block = block_over_tcp(
        |name, connection| if connection < 8 && !name.starts_with("warm") { NEVER } else { 9 },
    )
    .await;
    join_all((0..8).map(async |number| block.ask(&format!("warm{number}")).await)).await;
    assert_eq!(block.ask_after(1000, "a", PLAIN).await, (From(0), 12));
    assert_eq!(block.ask("b").await, (From(0), 0));
}
