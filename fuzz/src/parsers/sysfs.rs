//! No text in a made-up sysfs makes discovery panic, or hides a device.

use crate::input::taken;
use rdma_verbs_providers::read_sysfs;
use std::fs;
use tempfile::TempDir;

const FILES: [(&str, &str); 13] = [
    ("infiniband/rxe0/node_guid", "5054:00ff:fe12:3456"),
    ("infiniband/rxe0/node_type", "1: CA"),
    ("infiniband/rxe0/node_desc", "Software iWARP stack"),
    ("infiniband/rxe0/ports/1/state", "4: ACTIVE"),
    ("infiniband/rxe0/ports/1/link_layer", "Ethernet"),
    ("infiniband/rxe0/ports/1/pkeys/0", "0xffff"),
    ("infiniband/rxe0/ports/1/gids/0", "fe80:0000:0000:0000:5054:00ff:fe12:3456"),
    ("infiniband/rxe0/ports/1/gid_attrs/types/0", "IB/RoCE v1"),
    ("infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "eth0"),
    ("infiniband_verbs/uverbs0/ibdev", "rxe0"),
    ("infiniband_verbs/uverbs0/dev", "231:192"),
    ("infiniband_verbs/uverbs0/abi_version", "2"),
    ("net/eth0/ifindex", "3"),
];

thread_local!(static ROOT: TempDir = make_tree());

fn make_tree() -> TempDir {
    let root = TempDir::new().unwrap();
    for (file, text) in FILES {
        let path = root.path().join("sys/class").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

pub fn check(bytes: &[u8]) -> bool {
    let [choice, kept, rest @ ..] = bytes else { return false };
    let (file, text) = FILES[usize::from(*choice) % FILES.len()];
    let root = ROOT.with(|root| root.path().to_owned());
    let path = root.join("sys/class").join(file);
    // A slash would lead out of the tree.
    let rest = rest.iter().filter(|byte| **byte != b'/').copied();
    fs::write(&path, Vec::from_iter(text.bytes().take((*kept).into()).chain(rest))).unwrap();
    let [(name, gids)] = &read_sysfs(&root).unwrap()[..] else { panic!("there is one device") };
    assert_eq!(name, "rxe0");
    fs::write(path, text).unwrap();
    taken(gids.as_ref()).is_some()
}
