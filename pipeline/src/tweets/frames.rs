//! Cuts a stream of bytes into messages. It takes Server-Sent Events and JSON Lines alike, and does not look inside a
//! message.

use bytes::{Bytes, BytesMut};

/// A longer message is cut to just over this, so that it becomes a dead letter and memory stays bounded.
pub const MESSAGE_BYTES: usize = 1 << 20;
/// Leaves room for a field's name before a message of the full length.
const KEPT_BYTES: usize = MESSAGE_BYTES + 16;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Event names are ignored on purpose: some servers send the name as an event of its own, before a nameless one.
const IGNORED_FIELDS: [&[u8]; 4] = [b"event:", b"id:", b"retry:", b":"];

#[derive(Default)]
pub struct Framer {
    /// The start of a line that the last chunk did not finish.
    line: BytesMut,
    /// The data of the event under way. Its first line is a slice of the input, so the usual event is never copied.
    data: Option<Bytes>,
    more_data: Vec<u8>,
}

impl Framer {
    /// The messages that this chunk completes.
    pub fn push(&mut self, chunk: &Bytes) -> Vec<Bytes> {
        let (mut messages, mut start) = (Vec::new(), 0);
        for end in memchr::memchr_iter(b'\n', chunk) {
            let line = if self.line.is_empty() {
                chunk.slice(start..end.min(start + KEPT_BYTES))
            } else {
                self.keep(&chunk[start..end]);
                self.line.split().freeze()
            };
            self.take_line(&line, &mut messages);
            start = end + 1;
        }
        self.keep(&chunk[start..]);
        messages
    }

    /// The messages left at the end of a file, which need not end with a blank line.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.push(&Bytes::from_static(b"\n\n"))
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.line.extend_from_slice(&bytes[..bytes.len().min(KEPT_BYTES - self.line.len())]);
    }

    fn take_line(&mut self, line: &Bytes, messages: &mut Vec<Bytes>) {
        let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii();
        if let Some(data) = text.strip_prefix(b"data:").map(<[u8]>::trim_ascii_start) {
            match &self.data {
                None => self.data = Some(line.slice_ref(data)),
                Some(first) if first.len() + self.more_data.len() < KEPT_BYTES => {
                    self.more_data.push(b'\n');
                    self.more_data.extend_from_slice(data);
                    self.more_data.truncate(KEPT_BYTES - first.len());
                }
                Some(_) => {}
            }
        } else if !IGNORED_FIELDS.iter().any(|field| text.starts_with(field)) {
            let mut data = self.data.take().unwrap_or_default();
            if !self.more_data.is_empty() {
                data = [&data, &*std::mem::take(&mut self.more_data)].concat().into();
            }
            messages.extend([data, line.slice_ref(text)].into_iter().filter(|message| !message.is_empty()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(input: &[u8], chunk_bytes: usize) -> Vec<Bytes> {
        let mut framer = Framer::default();
        let mut messages: Vec<_> =
            input.chunks(chunk_bytes).flat_map(|chunk| framer.push(&chunk.to_vec().into())).collect();
        messages.extend(framer.finish());
        messages
    }

    #[test]
    fn events_and_lines_give_the_same_messages_however_the_bytes_arrive() {
        let input = "\u{feff}event: \"message\"\n\ndata: {\"a\": 1}\n\n: keep-alive\r\nid: 7\r\ndata:{\"b\":\r\ndata: 2}\r\n\r\n\
                     data:\n\n{\"c\": \"東京\"}\nnot json\n\ndata: last";
        for chunk_bytes in 1..=input.len() {
            let expected = ["{\"a\": 1}", "{\"b\":\n2}", "{\"c\": \"東京\"}", "not json", "last"];
            assert_eq!(frame(input.as_bytes(), chunk_bytes), expected, "in chunks of {chunk_bytes}");
        }
    }

    #[test]
    fn an_event_is_not_passed_on_before_its_blank_line() {
        assert!(Framer::default().push(&"data: {\"a\":\n".into()).is_empty());
    }

    #[test]
    fn an_endless_message_is_cut_just_over_the_limit_and_the_next_is_whole() {
        let long = "x".repeat(MESSAGE_BYTES);
        let input = format!("data: {long}\n\ndata: {long}{long}\n\ndata: {long}\ndata: {long}\ndata: x\n\nnext\n");
        for chunk_bytes in [1000, input.len()] {
            let lengths: Vec<_> = frame(input.as_bytes(), chunk_bytes).iter().map(Bytes::len).collect();
            assert_eq!(lengths, [MESSAGE_BYTES, KEPT_BYTES - "data: ".len(), KEPT_BYTES, 4]);
        }
    }
}
