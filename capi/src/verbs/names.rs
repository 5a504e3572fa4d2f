//! The names of values and the speeds of rates. Programs and their tests match the words exactly.

use std::ffi::{CStr, c_char, c_int};

/// Declares the function that names the values of an enum, from 0.
macro_rules! names {
    ($function:ident: $($name:literal),*) => {
        #[unsafe(no_mangle)]
        extern "C" fn $function(value: u32) -> *const c_char {
            const NAMES: &[&CStr] = &[$($name),*];
            NAMES.get(value as usize).unwrap_or(&c"unknown").as_ptr()
        }
    };
}

names! { ibv_node_type_str:
    c"unknown", c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router",
    c"iWARP NIC", c"usNIC", c"usNIC UDP", c"unspecified"
}

names! { ibv_port_state_str:
    c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"
}

names! { ibv_event_type_str:
    c"CQ error", c"local work queue catastrophic error", c"invalid request local work queue error",
    c"local access violation work queue error", c"communication established", c"send queue drained",
    c"path migrated", c"path migration request error", c"local catastrophic error", c"port active",
    c"port error", c"LID change", c"P_Key change", c"SM change", c"SRQ catastrophic error",
    c"SRQ limit reached", c"last WQE reached", c"client reregistration", c"GID table change",
    c"WQ fatal"
}

names! { ibv_wc_status_str:
    c"success", c"local length error", c"local QP operation error",
    c"local EE context operation error", c"local protection error", c"Work Request Flushed Error",
    c"memory management operation error", c"bad response error", c"local access error",
    c"remote invalid request error", c"remote access error", c"remote operation error",
    c"transport retry counter exceeded", c"RNR retry counter exceeded",
    c"local RDD violation error", c"remote invalid RD request", c"aborted error",
    c"invalid EE context number", c"invalid EE context state", c"fatal error",
    c"response timeout error", c"general error", c"TM error", c"TM software rendezvous"
}

const UNKNOWN: c_int = -1;
const FIRST_RATE: c_int = 2;
/// `IBV_RATE_MAX`, which stands for any speed without a code.
const PORT_RATE: c_int = 0;

/// For each `ibv_rate` from the first: Mbit/s, and multiples of 2.5 Gbit/s where rdma-core has one.
#[rustfmt::skip]
const RATES: [[c_int; 2]; 23] = [
    [2500, 1], [10000, 4], [30000, 12], [5000, 2], [20000, 8], [40000, 16], [60000, 24],
    [80000, 32], [120000, 48], [14062, UNKNOWN], [56250, UNKNOWN], [112500, UNKNOWN],
    [168750, UNKNOWN], [25781, UNKNOWN], [103125, UNKNOWN], [206250, UNKNOWN], [309375, UNKNOWN],
    [28125, 11], [53125, 20], [425000, 160], [637500, 240], [850000, 320], [1275000, 480],
];

fn speed(rate: c_int, unit: usize) -> c_int {
    (FIRST_RATE..).zip(RATES).find(|(code, _)| *code == rate).map_or(UNKNOWN, |(_, row)| row[unit])
}

fn rate(speed: c_int, unit: usize) -> c_int {
    let found = (FIRST_RATE..).zip(RATES).find(|(_, row)| row[unit] == speed && speed != UNKNOWN);
    found.map_or(PORT_RATE, |(code, _)| code)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    speed(rate, 0)
}

#[unsafe(no_mangle)]
extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    rate(mbps, 0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    speed(rate, 1)
}

#[unsafe(no_mangle)]
extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    rate(multiple, 1)
}
