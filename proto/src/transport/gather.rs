//! Sends a small request in one write.
//!
//! hyper flushes a call's headers before it takes the body, and the body before its end. That would be three packets for
//! each unary call, and the server would wake for each.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

/// One for the body and one for its end.
const TURNS: u8 = 2;

/// Tells a connection that a call is starting. Only then does it wait, so the messages of a stream go out at once.
#[derive(Clone, Default)]
pub struct CallStart(Arc<AtomicBool>);

impl CallStart {
    pub fn announce(&self) {
        self.0.store(true, Relaxed);
    }
}

/// A connection that lets other tasks have a turn before it flushes the start of a call. It never waits for a timer.
pub struct Gathering<S> {
    stream: BufWriter<S>,
    start: CallStart,
    /// `None` between flushes. Later calls do not renew it, or a steady flow of them would hold back the first.
    turns_left: Option<u8>,
}

impl<S: AsyncWrite> Gathering<S> {
    pub fn new(stream: S, start: CallStart) -> Self {
        Self { stream: BufWriter::new(stream), start, turns_left: None }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Gathering<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.turns_left.is_none() && !self.stream.buffer().is_empty() && self.start.0.swap(false, Relaxed) {
            self.turns_left = Some(TURNS);
        }
        self.turns_left = self.turns_left.and_then(|turns| turns.checked_sub(1));
        if self.turns_left.is_some() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Gathering<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    /// Writes, flushes once, and returns all that has gone out so far.
    fn send(connection: &mut Gathering<Vec<u8>>, text: &str) -> String {
        let (mut connection, context) = (Pin::new(connection), &mut Context::from_waker(Waker::noop()));
        assert!(connection.as_mut().poll_write(context, text.as_bytes()).is_ready());
        let is_flushed = connection.as_mut().poll_flush(context).is_ready();
        assert_eq!(is_flushed, connection.stream.buffer().is_empty());
        String::from_utf8(connection.stream.get_ref().clone()).unwrap()
    }

    #[test]
    fn the_start_of_a_call_is_gathered_and_later_messages_are_not() {
        let start = CallStart::default();
        let mut connection = Gathering::new(Vec::new(), start.clone());
        start.announce();
        let sent = ["", "a", "b", "c", "d"].map(|text| send(&mut connection, text));
        assert_eq!(sent, ["", "", "", "abc", "abcd"]);
    }

    #[test]
    fn further_calls_do_not_hold_back_the_first() {
        let start = CallStart::default();
        let mut connection = Gathering::new(Vec::new(), start.clone());
        let sent = ["a", "b", "c"].map(|text| {
            start.announce();
            send(&mut connection, text)
        });
        assert_eq!(sent, ["", "", "abc"]);
    }
}
