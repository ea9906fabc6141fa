//! Help catalogs, and the values that are put into their topics.

#![no_main]

use btl::help::{Catalog, printable};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: (&str, &str)| {
    let (source, value) = input;
    assert!(!printable(value).contains(char::is_control));
    if let Err(error) = Catalog::validate(source) {
        assert!(!error.to_string().is_empty());
        return;
    }
    // SAFETY: nothing that is made from the catalog outlives this call.
    let source: &'static str = unsafe { &*std::ptr::from_ref(source) };
    for topic in Catalog::new("fuzz", source).topics() {
        let message = topic.__render(&[("a", &value)]);
        assert!(topic.template().contains('\x1b') || !message.text().contains('\x1b'));
    }
});
