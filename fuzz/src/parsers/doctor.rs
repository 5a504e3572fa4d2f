//! No greeting or frame of `verbs doctor` makes its parser panic, and an intact one is understood.

use crate::doctor::dialogue::{Dialogue, PeerFailed};
use crate::input::{damaged, taken};
use crate::mocks::tcp::{link_hearing, said_by};
use std::sync::LazyLock;

const BODY: &[u8] = b"an endpoint";

fn swap(dialogue: &Dialogue) -> anyhow::Result<Vec<u8>> {
    Ok(dialogue.swap(Ok(()), |()| BODY.into())?.1)
}

static SAID: LazyLock<Vec<u8>> = LazyLock::new(|| {
    said_by(|link| {
        let dialogue = Dialogue::over(link);
        drop((dialogue.greet(), swap(&dialogue)));
    })
});

pub fn check(damage: &[u8]) -> bool {
    let heard = damaged(&SAID, damage);
    let (link, _peer) = link_hearing(&heard);
    let dialogue = Dialogue::over(link);
    let body = dialogue.greet().and_then(|_| swap(&dialogue));
    assert!(heard != *SAID || body.as_deref().is_ok_and(|body| body == BODY));
    // The report makes the peer's own words printable.
    !body.as_ref().is_err_and(|error| error.is::<PeerFailed>()) && taken(body).is_some()
}
