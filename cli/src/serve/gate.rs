//! Ends a gRPC call that is under way.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame};
use tonic::Status;

/// One direction of a call, which ends with an error status at the first data that may not pass.
pub struct Gate<B, P> {
    body: Option<B>,
    pass: P,
}

impl<B, P: Fn() -> Result<(), Status>> Gate<B, P> {
    pub fn new(body: B, pass: P) -> Self {
        Self { body: Some(body), pass }
    }
}

impl<B: Body + Unpin, P: Fn() -> Result<(), Status> + Unpin> Body for Gate<B, P> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if matches!(&frame, Some(Ok(frame)) if frame.is_data())
            && let Err(status) = (self.pass)()
        {
            self.body = None;
            let mut trailers = http::HeaderMap::new();
            return Poll::Ready(status.add_header(&mut trailers).ok().map(|()| Ok(Frame::trailers(trailers))));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(B::is_end_stream)
    }
}
