//! Reading the rest of a request's body when its handler has not.
//!
//! Otherwise hyper closes an HTTP/1 connection after a reply that did not say so, and the client's
//! next request on that connection fails.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::Version;
use axum::http::header::EXPECT;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};

/// A client that is still sending after this long sees its own request fail, and not a later one.
const READ_FOR: Duration = Duration::from_secs(5);

pub(crate) fn read_when_dropped(request: Request<Incoming>) -> Request {
    // Reading would tell a client that waits for `100 Continue` to send a body that nobody wants.
    let waits = request.headers().contains_key(EXPECT);
    if waits || request.version() >= Version::HTTP_2 || request.body().is_end_stream() {
        return request.map(Body::new);
    }
    request.map(|body| Body::new(Unread(Some(body))))
}

/// It holds the body until that has ended.
struct Unread(Option<Incoming>);

impl hyper::body::Body for Unread {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        self.0.take_if(|_| !matches!(frame, Some(Ok(_))));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        let rest = self.0.take().filter(|body| !body.is_end_stream());
        if let Some((mut rest, runtime)) = rest.zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(async move {
                let read = async { while let Some(Ok(_)) = rest.frame().await {} };
                tokio::time::timeout(READ_FOR, read).await
            });
        }
    }
}
