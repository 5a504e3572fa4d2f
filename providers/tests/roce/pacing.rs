//! How soon a sender recovers, how much it wastes, and when it gives up. All times are simulated.

use crate::net::{MILLISECOND, Net, Weather, usual};
use crate::node::MEMORY;
use rdma_verbs_providers::contract::{SendOperation as Op, *};

const PACKETS: u64 = MEMORY as u64 / 256;

fn transfer(weather: Weather, is_read: bool) -> Net {
    let mut net = Net::new(0, QpType::RC, weather, &usual());
    let place = net.nodes[1].remote(0);
    let operation =
        if is_read { Op::Read { from: place } } else { Op::Write { to: place, imm: None } };
    net.nodes[0].post(0, operation, 0..MEMORY);
    assert_eq!(net.completion(0).status, Status::SUCCESS);
    net
}

#[test]
fn a_clean_link_sees_each_packet_once_and_few_acknowledgements() {
    let [requests, answers] = transfer(Weather::default(), false).counts;
    assert!(requests == PACKETS && answers <= PACKETS / 16, "{requests} {answers}");
}

#[test]
fn a_slow_receiver_is_kept_busy_and_not_flooded() {
    const EACH: u64 = 4000;
    for is_read in [false, true] {
        let net = transfer(Weather { bottleneck: Some((EACH, 80)), ..Weather::default() }, is_read);
        let (sent, ideal) = (net.counts[usize::from(is_read)], PACKETS * EACH);
        println!("read {is_read}: {sent} packets, {} ns against {ideal}", net.now);
        assert!(sent < PACKETS * 3 / 2 && net.now < 2 * ideal, "{sent} packets, {} ns", net.now);
    }
}

#[test]
fn slight_loss_costs_less_than_half_of_the_rate() {
    let link = Weather { bottleneck: Some((1500, 1000)), ..Weather::default() };
    let (clean, lossy) = (transfer(link, false), transfer(Weather { loss: 0.001, ..link }, false));
    assert!(lossy.counts[0] > PACKETS && lossy.now < 2 * clean.now, "{} {}", clean.now, lossy.now);
}

#[test]
fn a_lost_last_packet_waits_for_no_timeout_and_spends_no_retry() {
    let attributes = QpAttributes { retries: Some(0), ..usual() };
    let mut net = Net::new(0, QpType::RC, Weather::default(), &attributes);
    let place = net.nodes[1].remote(0);
    let write = Op::Write { to: place, imm: None };
    net.nodes[0].post(0, write, 0..8);
    net.completion(0);
    for operation in [write, Op::Read { from: place }, Op::FetchAdd { word: place, add: 1 }] {
        let start = net.now;
        net.nodes[0].post(1, operation, 0..8);
        net.nodes[0].engine.transmit(false);
        assert_eq!(net.nodes[0].sent.try_iter().count(), 1);
        assert_eq!(net.completion(0).status, Status::SUCCESS);
        assert!(net.now - start < 3 * MILLISECOND, "{operation:?}: {}", net.now - start);
    }
}

#[test]
fn silence_ends_after_one_timeout_for_each_try() {
    let mut net = Net::new(0, QpType::RC, Weather { loss: 1.0, ..Weather::default() }, &usual());
    net.nodes[0].post(0, Op::Send { imm: None }, 0..8);
    assert_eq!(net.completion(0).status, Status::RETRY_EXCEEDED);
    assert_eq!(net.now, 7 * (4096 << 16));
    assert!(net.counts[0] < 16, "{}", net.counts[0]);
}

#[test]
fn a_missing_receive_is_tried_for_as_often_as_asked() {
    let attributes = QpAttributes { rnr_retries: Some(3), ..usual() };
    let mut net = Net::new(0, QpType::RC, Weather::default(), &attributes);
    net.nodes[0].post(0, Op::Send { imm: None }, 0..8);
    assert_eq!((net.completion(0).status, net.counts), (Status::RNR_RETRY_EXCEEDED, [4, 4]));
}
