//! The parameters of start-up.

use std::time::Duration;

use crate::params::{Declaration, Param};
use crate::transport::connect::{HostPort, NotHostPort};

pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) static TIMEOUT: Param<Duration> = Param::duration(
    "bootstrap.timeout",
    "60s",
    Duration::from_millis(1)..=LONGEST_TIMEOUT,
    "How long a rank waits for rank 0, and rank 0 for its own address and then for the other \
     ranks. Under a launcher, how long a rank waits for a PMI-1 reply or for its host's PMIx ranks.",
);

pub(crate) static LISTEN: Param<Option<HostPort>> = Param::custom(
    "bootstrap.listen",
    "",
    &parse_listen,
    "The host:port at which rank 0 listens, such as 0.0.0.0:7000 behind port mapping. Empty means \
     BTL_ROOT.",
);

pub(crate) static LIBPMIX: Param<String> = Param::text(
    "bootstrap.libpmix",
    "libpmix.so.2",
    "The name or path of the library to load under a launcher that speaks PMIx.",
);

pub(super) static PARAMS: &[&dyn Declaration] = &[&TIMEOUT, &LISTEN, &LIBPMIX];

fn parse_listen(text: &str) -> Result<Option<HostPort>, NotHostPort> {
    match (!text.is_empty())
        .then(|| HostPort::parse(text))
        .transpose()?
    {
        Some(place) if place.port() == 0 => Err(NotHostPort::Shape),
        place => Ok(place),
    }
}
