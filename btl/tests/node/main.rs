//! What the node does whatever its transports: choosing among them, and staying within bounds.

mod bounds;
mod limits;
mod routing;
mod seeing;
mod support;

const TAG: btl::Tag = btl::Tag::new(1);
