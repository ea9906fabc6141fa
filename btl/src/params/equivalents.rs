//! What the names of Open MPI and NCCL are called here.

/// Open MPI's BTLs that have another name here.
const TRANSPORTS: &[(&str, &str)] = &[("self", "loopback"), ("vader", "sm"), ("smcuda", "sm")];

/// The parameters whose names here differ by more than spelling, in lower case and without `btl_`
/// in front.
const PARAMETERS: &[(&str, &str)] = &[
    ("btl", "btl.transports"),
    ("oob_tcp_if_include", "openib.control_if_include"),
    ("oob_tcp_if_exclude", "openib.control_if_exclude"),
    ("tcp_port_min_v4", "btl.listen_port_min"),
    ("tcp_port_min_v6", "btl.listen_port_min"),
    ("tcp_port_range_v4", "btl.listen_port_range"),
    ("tcp_port_range_v6", "btl.listen_port_range"),
    ("tcp_links", "tcp.max_rails"),
    ("tcp_max_send_size", "tcp.chunk_size"),
    ("sm_single_copy_mechanism", "sm.single_copy"),
    ("openib_min_rdma_pipeline_size", "openib.min_rdma_size"),
    ("openib_max_send_size", "openib.receive_queues"),
    ("nccl_socket_ifname", "tcp.if_include"),
    ("nccl_ib_hca", "openib.if_include"),
    ("nccl_ib_gid_index", "openib.gid_index"),
    ("nccl_ib_tc", "openib.ib_traffic_class"),
    ("nccl_ib_sl", "openib.ib_service_level"),
    ("nccl_ib_timeout", "openib.ib_timeout"),
];

/// The transport that does the work of one of Open MPI's BTLs, if that has another name.
pub(crate) fn transport(name: &str) -> Option<&'static str> {
    find(TRANSPORTS, name)
}

/// The name that one of their parameters would have here. It may be no parameter at all.
///
/// `name` may be spelled as on a command line, as a variable, or with a section.
pub(super) fn parameter(name: &str) -> Option<String> {
    let name = name.to_ascii_lowercase().replace(['.', '-'], "_");
    let mut name = name
        .trim_start_matches("btl_")
        .trim_start_matches("ompi_mca_");
    name = name.trim_start_matches("btl_");
    if let Some(renamed) = find(PARAMETERS, name) {
        return Some(renamed.into());
    }
    let (section, key) = name.split_once('_')?;
    let section = transport(section).unwrap_or(section);
    let renamed = find(PARAMETERS, &format!("{section}_{key}"));
    Some(renamed.map_or_else(|| format!("{section}.{key}"), String::from))
}

fn find(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|it| it.0 == name).map(|it| it.1)
}
