//! The limits of a device's offloads. The fields keep the names that libibverbs gives them.

/// On-demand paging: `IBV_ODP_SUPPORT*` bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_odp_caps")]
pub struct OdpCaps {
    /// Whether it has any, and whether a registration can cover the whole address space.
    pub general_caps: u64,
    /// The operations that may fault on RC.
    pub rc_odp_caps: u32,
    /// Those on UC.
    pub uc_odp_caps: u32,
    /// Those on UD.
    pub ud_odp_caps: u32,
    /// Those on XRC.
    pub xrc_odp_caps: u32,
}

/// TCP segmentation offload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_tso_caps")]
pub struct TsoCaps {
    /// The longest payload that it segments, in bytes.
    pub max_tso: u32,
    /// A bit for each type of queue pair that has it.
    pub supported_qpts: u32,
}

/// Receive-side scaling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_rss_caps")]
pub struct RssCaps {
    /// A bit for each type of queue pair that has it.
    pub supported_qpts: u32,
    /// The most indirection tables.
    pub max_rwq_indirection_tables: u32,
    /// The most entries in one.
    pub max_rwq_indirection_table_size: u32,
    /// A bit for each header field that it can hash.
    pub rx_hash_fields_mask: u64,
    /// A bit for each hash function.
    pub rx_hash_function: u8,
}

/// Limiting a queue pair's rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_packet_pacing_caps")]
pub struct PacketPacingCaps {
    /// The lowest limit, in kbit/s.
    pub qp_rate_limit_min: u32,
    /// The highest limit, in kbit/s.
    pub qp_rate_limit_max: u32,
    /// A bit for each type of queue pair that has it.
    pub supported_qpts: u32,
}

/// Tag matching.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_tm_caps")]
pub struct TagMatchingCaps {
    /// The longest rendezvous header, in bytes.
    pub max_rndv_hdr_size: u32,
    /// The most tagged buffers in a list.
    pub max_num_tags: u32,
    /// The `IBV_TM_CAP_*` bits.
    pub flags: u32,
    /// The most outstanding operations on a list.
    pub max_ops: u32,
    /// The most pieces in a tagged buffer.
    pub max_sge: u32,
}

/// Gathering completions into fewer events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_cq_moderation_caps")]
pub struct CqModerationCaps {
    /// The most completions for one event.
    pub max_cq_count: u16,
    /// The longest delay of an event, in microseconds.
    pub max_cq_period: u16,
}
