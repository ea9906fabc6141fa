use super::wire::MAX_TEXT;
use super::*;
use crate::Address;
use crate::transport::{Identity, Secret};

#[test]
fn messages_survive_the_wire_and_no_part_of_one_is_taken_for_it() {
    let member = Address::new(&Identity::for_tests(1), &[("tcp", vec![1, 2])]).unwrap();
    let client = member.identity().node().as_new_client([7; 8]);
    let server = member.with_identity(member.identity().node().as_known_to(client), Secret::NONE);
    let request = |address: &Address| Message::Request {
        name: "é".repeat(MAX_TEXT / 2),
        address: address.clone(),
    };
    for message in [
        request(&member),
        Message::Welcome(server.clone()),
        Message::Refused("why".into()),
        Message::Full(3),
        Message::Adopt("tcp".into()),
        Message::Done,
    ] {
        let bytes = message.encode();
        assert_eq!(Message::len(&bytes).unwrap(), bytes.len());
        assert_eq!(Message::decode(&bytes).unwrap(), message);
        assert!((0..bytes.len()).all(|len| Message::decode(&bytes[..len]).is_err()));
    }
    // Neither side may choose the role that the other has for it.
    for message in [request(&server), Message::Welcome(member)] {
        assert!(Message::decode(&message.encode()).is_err());
    }
    assert!(Message::len(&[0xff, 0xff]).is_err());
}
