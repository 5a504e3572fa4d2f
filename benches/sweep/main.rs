//! One game between two processes, through one interface. `cargo xtask bench sweep` runs it.
//!
//! `sweep PROVIDER GAME PROGRAM...` starts `PROGRAM` as both ends, and prints the
//! nanoseconds of a message. `sweep end INTERFACE` is such a program, and so is `peer.c`.

mod futures;
mod game;
mod polling;
mod raw;
mod referee;
mod safe;
mod side;

use anyhow::{Result, bail};
use game::Game;
use side::Side;
use std::{env, thread};

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["end", interface, game, address, port] => {
            end(interface, game.parse()?, address, port.parse()?)
        }
        [provider, game, ref program @ ..] => referee::run(provider, game, program),
        _ => bail!("run `cargo xtask bench sweep`"),
    }
}

/// With port 0 it is the server, and prints its port. Either end lasts until it is killed.
fn end(interface: &str, game: Game, address: &str, port: u16) -> Result<()> {
    let play = match interface {
        "safe" => polling::play::<safe::Queues>,
        "raw" => polling::play::<raw::Queues>,
        "async" => futures::play,
        _ => bail!("there is no interface {interface:?}"),
    };
    if port == 0 {
        return play(Side::listen(address, game)?, game).map(drop);
    }
    let client = || play(Side::dial(address, port, game)?, game);
    let rate: Result<f64> = thread::scope(|scope| {
        let threads: Vec<_> = (0..game.threads).map(|_| scope.spawn(client)).collect();
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).sum()
    });
    println!("{}", 1e9 / rate?);
    loop {
        thread::park();
    }
}
