//! One file for each parser. `cargo xtask fuzz` takes its names from this folder.

mod command_line;
mod doctor;
mod endpoint;
mod nldev;
mod perf;
mod ping;
mod pingpong;
mod remote_region;
mod roce_cm;
mod roce_packet;
mod route_header;
mod shm_cm;
mod shm_description;
mod shm_request;
mod sysfs;
mod ucma;

/// Gives a parser an input, panics if it breaks a rule, and says whether it took the input.
pub type Check = fn(&[u8]) -> bool;

/// Every parser, by the name of its file.
pub const ALL: &[(&str, Check)] = &[
    ("command_line", command_line::check),
    ("doctor", doctor::check),
    ("endpoint", endpoint::check),
    ("nldev", nldev::check),
    ("perf", perf::check),
    ("ping", ping::check),
    ("pingpong", pingpong::check),
    ("remote_region", remote_region::check),
    ("roce_cm", roce_cm::check),
    ("roce_packet", roce_packet::check),
    ("route_header", route_header::check),
    ("shm_cm", shm_cm::check),
    ("shm_description", shm_description::check),
    ("shm_request", shm_request::check),
    ("sysfs", sysfs::check),
    ("ucma", ucma::check),
];
