//! `verbs devices`, `devinfo` and `gids`.

use crate::{succeeded, verbs};
use serde_json::Value;

fn text(arguments: &str) -> String {
    succeeded(&verbs(arguments).output().unwrap())
}

/// `shm0` is listed last.
fn last_object(arguments: &str) -> Value {
    serde_json::from_str::<Vec<Value>>(&text(&format!("{arguments} --json")))
        .unwrap()
        .pop()
        .unwrap()
}

#[test]
fn devinfo_lists_and_prints_shm0() {
    assert!(text("devinfo -l").contains("\tshm0\n"));
    let one = text("devinfo -d shm0");
    assert!(one.starts_with("hca_id:\tshm0\n") && one.contains("PORT_ACTIVE (4)"), "{one}");
    let all = verbs("devinfo").output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&all).ends_with(&one));
}

#[test]
fn text_and_json_agree() {
    let (device, info) = (last_object("devices"), last_object("devinfo -d shm0"));
    assert_eq!(last_object("devinfo -l"), device);
    for key in ["name", "node_guid", "provider", "interface", "numa_node", "pci_address"] {
        assert_eq!(info.get(key), Some(&device[key]), "{key}");
    }
    let last_row = |arguments| -> Vec<String> {
        text(arguments).lines().last().unwrap().split_whitespace().map(String::from).collect()
    };
    let guid = device["node_guid"].as_str().unwrap();
    assert_eq!(last_row("devices"), ["shm0", guid, "shm", "-", "-", "-"]);

    let depth = format!("\tmax_qp_wr:\t\t\t{}\n", info["attributes"]["max_qp_wr"]);
    assert!(text("devinfo -v -d shm0").contains(&depth));

    let gid = last_object("gids -d shm0");
    assert_eq!(gid["gid"], info["ports"][0]["gids"][0]["gid"]);
    assert_eq!((&gid["provider"], &gid["default"]), (&"shm".into(), &true.into()));
    assert_eq!(last_row("gids -d shm0")[..4], ["shm0", "1", "0", gid["gid"].as_str().unwrap()]);
}
