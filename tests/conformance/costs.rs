//! What the control path must not pay for again and again.

use rdma_verbs::{Access, Device, Provider};
use rdma_verbs_tests::programs::eventually;
use rdma_verbs_tests::*;
use seccompiler::SeccompAction;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        later_connections_open_no_file.only(Provider::Rxe).own_commands(),
        later_listings_open_no_file.only(Provider::Rxe),
        long_gid_table_is_read_whole.only(Provider::Rxe).in_guest(),
        small_regions_share_mappings.only(Provider::Shm),
    );
}

fn forbid_opening_files() -> Result<()> {
    filter(libc::SYS_openat, Vec::new(), SeccompAction::KillProcess)
}

fn later_connections_open_no_file(device: &Device) -> Result<()> {
    let context = device.open()?;
    Safe::pair_on(&context, &Setup::default())?;
    forbid_opening_files()?;
    let (mut a, mut b) = Safe::pair_on(&context, &Setup::default())?;
    exchange(&mut a, &mut b)
}

fn later_listings_open_no_file(device: &Device) -> Result<()> {
    let names = || anyhow::Ok(format!("{:?}", Device::list()?));
    let first = names()?;
    forbid_opening_files()?;
    assert_eq!(names()?, first);
    assert!(first.contains(device.name()));
    Ok(())
}

/// The first query offers room for only a few.
fn long_gid_table_is_read_whole(_: &Device) -> Result<()> {
    const ADDED: usize = 40;
    let cable = Cable::new(Provider::Rxe)?;
    let add = |host| format!("address add 2001:db8:4::{host}/64 dev {} nodad\n", cable.near);
    ip(&(1..=ADDED).map(add).collect::<String>())?;
    let context = cable.device.open()?;
    let table = eventually("the whole table", || {
        Ok(Some(context.query_gids(1)?).filter(|table| table.len() >= ADDED + 2))
    })?;
    for entry in &table {
        assert_eq!(context.query_gid_slot(1, entry.index)?, Some(*entry));
    }
    let slots = context.query_port(1)?.gid_tbl_len;
    assert_eq!(context.query_gid_slot(1, slots - 1)?, None);
    assert_mentions(context.query_gid_slot(1, slots).unwrap_err(), &["has no GID slot"]);
    Ok(())
}

fn small_regions_share_mappings(device: &Device) -> Result<()> {
    const REGIONS: u64 = 3000;
    let pd = device.open()?.alloc_pd()?;
    let before = Resources::now()?.mappings;
    let mut regions = Vec::new();
    for number in 0..REGIONS {
        regions.push_mut(pd.region(8, Access::empty())?).store(0, number)?;
    }
    let added = Resources::now()?.mappings - before;
    assert!(added < REGIONS as usize / 10, "they take {added} mappings");

    let kept: Vec<_> = regions.into_iter().step_by(2).collect();
    for (number, region) in (0..).step_by(2).zip(kept) {
        assert_eq!(region.load(0)?, number, "a neighbour has taken its page along");
    }
    Ok(())
}
