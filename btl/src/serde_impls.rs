//! Addresses and region keys as byte strings in any serde format.

use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Address, RegionKey};

struct ByteString;

impl<'de> Visitor<'de> for ByteString {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at most {} bytes", Address::MAX_LEN)
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        match bytes.len() {
            ..=Address::MAX_LEN => Ok(bytes.to_vec()),
            len => Err(E::invalid_length(len, &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<u8>, A::Error> {
        let mut bytes = Vec::new();
        while let Some(byte) = sequence.next_element()? {
            if bytes.len() == Address::MAX_LEN {
                return Err(A::Error::invalid_length(bytes.len() + 1, &self));
            }
            bytes.push(byte);
        }
        Ok(bytes)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&deserializer.deserialize_bytes(ByteString)?).map_err(D::Error::custom)
    }
}

impl Serialize for RegionKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

impl<'de> Deserialize<'de> for RegionKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&deserializer.deserialize_bytes(ByteString)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use serde::de::IntoDeserializer;
    use serde::de::value::Error;

    use super::*;
    use crate::transport::Identity;

    #[test]
    fn an_address_is_read_from_a_sequence_and_checked() {
        let address = Address::new(&Identity::for_tests(1), &[]).unwrap();
        let read = |bytes: &[u8]| -> Result<_, Error> {
            Address::deserialize(bytes.to_vec().into_deserializer())
        };
        assert_eq!(read(address.as_bytes()).unwrap(), address);
        let error = read(&address.as_bytes()[..20]).unwrap_err();
        assert!(error.to_string().contains("truncated"), "{error}");
        let error = read(&[0; 5000]).unwrap_err();
        assert!(error.to_string().contains("at most 4096"), "{error}");
    }
}
