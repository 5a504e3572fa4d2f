//! `verbs asyncwatch`, beside `ibv_asyncwatch`.

use nix::sys::signal::Signal;
use rdma_verbs::{Device, Provider, link};
use rdma_verbs_tests::programs::{Running, eventually, system, verbs};
use rdma_verbs_tests::{Cable, PATIENCE, Result, Suite, ip};
use serde_json::Value;
use std::fs;

pub fn add(suite: &mut Suite) {
    suite
        .case("tools/asyncwatch/port_and_removal", port_and_removal)
        .only(Provider::Rxe)
        .in_guest()
        .alone();
}

fn port_and_removal(_: &Device) -> Result<()> {
    let cable = Cable::new(Provider::Rxe)?;
    let name = cable.device.name();
    let mut theirs = Running::start(system(&format!("ibv_asyncwatch -d {name}")))?;
    let mut text = Running::start(verbs(&format!("asyncwatch -d {name}"))?)?;
    let mut json = Running::start(verbs(&format!("asyncwatch -d {name} --json"))?)?;
    for watcher in [&theirs, &text, &json] {
        let is_events = |fd: fs::DirEntry| {
            fs::read_link(fd.path())
                .is_ok_and(|to| to.to_string_lossy().contains("infinibandevent"))
        };
        let descriptors = format!("/proc/{}/fd", watcher.pid());
        eventually("a watcher", || {
            Ok(fs::read_dir(&descriptors)?.flatten().any(is_events).then_some(()))
        })?;
    }

    ip(&format!("link set {} down", cable.near))?;
    for watcher in [&theirs, &text] {
        watcher.wait_for_output("\n  event_type IBV_EVENT_PORT_ERR (10), port 1\n")?;
    }
    json.wait_for_output("PORT_ERR")?;
    theirs.signal(Signal::SIGINT)?;
    theirs.wait()?;

    // This waits for everyone who has the device open.
    link::force_delete(&cable.device)?.wait(PATIENCE)?;
    text.wait()?.failed_with("has been removed")?;
    let events =
        json.wait()?.stdout.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let down = events.iter().find(|event| event["event"] == "PORT_ERR").expect("it was printed");
    assert!(down["port"] == 1 && down["device"]["interface"] == *cable.near, "{down}");
    Ok(())
}
