//! Passing bodies and upgraded connections on, until the guest at their other end has stopped.

use aenv_control::{End, RequestBody};
use axum::body::Body;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use futures_util::StreamExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

/// Copies both ways between an upgraded client and a guest, until either ends or `ended` does.
pub(crate) fn splice<S: AsyncRead + AsyncWrite + Send + Unpin>(
    client: OnUpgrade,
    guest: impl Future<Output = hyper::Result<S>> + Send + 'static,
    ended: impl Future + Send + 'static,
) {
    spawn_until(ended, async {
        let (client, mut guest) = tokio::try_join!(client, guest).ok()?;
        let size = 64 * 1024;
        tokio::io::copy_bidirectional_with_sizes(&mut TokioIo::new(client), &mut guest, size, size)
            .await
            .ok()
    });
}

pub(super) fn spawn_until(ended: impl Future + Send + 'static, work: impl Future + Send + 'static) {
    tokio::spawn(async move {
        tokio::select! {
            _ = work => {}
            _ = ended => {}
        }
    });
}

/// As [`remove_hop_headers`], but a wish to upgrade is passed on.
pub(crate) fn keep_upgrade(headers: &mut HeaderMap) {
    let upgrade = headers.get(header::UPGRADE).cloned();
    remove_hop_headers(headers);
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

/// Removes the headers that are about one connection and not about the message.
pub(crate) fn remove_hop_headers(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed =
        listed.flat_map(|value| value.split(',')).filter_map(|name| name.trim().parse().ok());
    for name in listed.collect::<Vec<HeaderName>>() {
        headers.remove(name);
    }
    for name in
        ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"]
    {
        headers.remove(name);
    }
}

pub(super) fn to_guest(body: Body) -> RequestBody {
    body.map_err(Into::into).boxed_unsync()
}

/// A guest's reply, which breaks off when the guest stops.
pub(crate) fn from_guest(
    body: Incoming,
    ended: impl Future<Output = End> + Send + 'static,
) -> Body {
    use hyper::body::Body as _;

    if body.is_end_stream() {
        return Body::empty();
    }
    let state = Some((body.into_data_stream(), Box::pin(ended)));
    Body::from_stream(futures_util::stream::unfold(state, async |state| {
        let (mut chunks, mut ended) = state?;
        tokio::select! {
            biased;
            chunk = chunks.next() => Some((chunk?.map_err(std::io::Error::other), Some((chunks, ended)))),
            end = &mut ended => Some((Err(std::io::Error::other(end.to_string())), None)),
        }
    }))
}
