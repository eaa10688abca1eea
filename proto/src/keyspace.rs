//! How a call names its keyspace.

/// The gRPC metadata that names a call's keyspace.
pub const HEADER: &str = "tallygrid-keyspace";
/// The keyspace of a call that names none.
pub const DEFAULT_KEYSPACE: &str = "default";
pub const NAME_BYTES: usize = 63;

/// Says what is wrong with a name, if anything is.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    if (1..=NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(2 * NAME_BYTES).collect();
    Err(format!("{shown:?} is not a keyspace's name, which has 1 to {NAME_BYTES} of a-z, 0-9, `-` and `_`"))
}

/// The keyspace that a call names, given the bytes of its [`HEADER`].
pub fn named_by(header: Option<&[u8]>) -> Result<&str, tonic::Status> {
    let Some(header) = header else { return Ok(DEFAULT_KEYSPACE) };
    let name = str::from_utf8(header).unwrap_or("\u{fffd}");
    check_name(name).map(|()| name).map_err(tonic::Status::invalid_argument)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_names_a_valid_keyspace_or_none() {
        assert_eq!(named_by(None).unwrap(), DEFAULT_KEYSPACE);
        assert_eq!(named_by(Some(b"north-2_b")).unwrap(), "north-2_b");
        assert!(named_by(Some(&[b'a'; NAME_BYTES])).is_ok());
        for bad in [&b""[..], b"North", b"a/b", b"a b", b"\xff", &[b'a'; NAME_BYTES + 1]] {
            assert_eq!(named_by(Some(bad)).unwrap_err().code(), tonic::Code::InvalidArgument);
        }
    }
}
