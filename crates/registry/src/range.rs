//! Parts of blobs. A digest cannot vouch for a part, so everything else about it is checked.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{mem, slice};

use bytes::{Bytes, BytesMut};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_RANGE, RANGE};
use reqwest::{Response, StatusCode, Url};
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use crate::documents::BRIEFLY;
use crate::endpoint::Endpoint;
use crate::transport::{Ask, SILENCE, fault, header, next_chunk, silent};
use crate::{Client, Download, RegistryError, RemoteBlob, Repository, Result, digest};

/// A place that is silent is asked this many times before the client's patience ends.
const SILENCES: u32 = 3;
/// In bytes a second. A transfer that is slower counts as silence.
const LEAST_RATE: u64 = 64 << 10;

#[derive(Debug)]
pub enum Fetched {
    /// Exactly the bytes that were asked for.
    Range(Bytes),
    /// The registry ignores `Range`. A caller that does not keep all this will fetch it again.
    Whole(Whole),
}

/// A blob from its first byte. Its size and digest are checked before the last chunk is given.
#[derive(Debug)]
pub struct Whole(Box<Checked>);

#[derive(Debug)]
struct Checked {
    download: Download,
    from: Url,
    digest: String,
    hash: Sha256,
    left: u64,
}

impl Whole {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let Checked { download, from, digest, hash, left } = &mut *self.0;
        if *left == 0 {
            return Ok(None);
        }
        let chunk = download.next().await?.filter(|chunk| chunk.len() as u64 <= *left);
        let chunk = chunk.ok_or_else(|| another_size(from))?;
        hash.update(&chunk);
        if chunk.len() as u64 == *left && digest::finish(mem::take(hash)) != *digest {
            return Err(fault(from, "sends a blob that does not have its digest"));
        }
        *left -= chunk.len() as u64;
        Ok(Some(chunk))
    }
}

enum Answer {
    Range(Bytes),
    Whole(Box<Response>),
}

impl Client {
    /// Reads a range of a blob, and retries transient failures for about 30 s.
    pub async fn read_range(&self, blob: &RemoteBlob, range: Range<u64>) -> Result<Fetched> {
        let Range { start, end } = range;
        if start > end || end > blob.size {
            return Err(RegistryError::Range { start, end, size: blob.size });
        }
        if range.is_empty() {
            return Ok(Fetched::Range(Bytes::new()));
        }
        let (places, silence) = (self.places(&blob.repositories)?, self.patience / SILENCES);
        let limit = silence + Duration::from_secs((end - start) / LEAST_RATE);
        let attempt = |endpoint: Arc<Endpoint>| async move {
            let outcome = timeout(limit, read(&endpoint, blob, &(start..end), silence)).await;
            let outcome = outcome.unwrap_or_else(|_| Err(silent(&endpoint.root)));
            outcome.inspect_err(|_| endpoint.set_location(&blob.digest, None))
        };
        Ok(match places.first(&blob.digest, self.patience, attempt).await? {
            Answer::Range(bytes) => Fetched::Range(bytes),
            Answer::Whole(response) => Fetched::Whole(Whole(Box::new(Checked {
                from: response.url().clone(),
                download: Download::new(places, &blob.digest, self.patience)
                    .reading(*response, silence),
                digest: blob.digest.clone(),
                hash: Sha256::new(),
                left: blob.size,
            }))),
        })
    }

    /// Proves that the repository's login can read the blob, and gives its size if that is told.
    pub async fn blob_size(&self, repository: &Repository, digest: &str) -> Result<Option<u64>> {
        // A location that is signed for GET may refuse HEAD.
        let attempt = |endpoint: Arc<Endpoint>| async move {
            let ask = ranged(endpoint.url("blobs", digest).await?, &(0..1), SILENCE);
            let mut response = endpoint.fetch(ask, digest).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                return Ok(response.content_length());
            }
            // A connection is used again only once its body has been read.
            next_chunk(&mut response, SILENCE).await?;
            Ok(content_range(&response).and_then(|(_, size)| size))
        };
        self.places(slice::from_ref(repository))?.first(digest, BRIEFLY, attempt).await
    }
}

fn ranged(url: Url, range: &Range<u64>, silence: Duration) -> Ask<'static> {
    let bytes = format!("bytes={}-{}", range.start, range.end - 1);
    Ask::get(url).header(RANGE, &bytes).header(ACCEPT_ENCODING, "identity").within(silence)
}

async fn request(
    endpoint: &Endpoint,
    digest: &str,
    range: &Range<u64>,
    silence: Duration,
) -> Result<Response> {
    // Stores tell of an expired signature in many ways, so any refusal counts as that.
    if let Some(location) = endpoint.location(digest)
        && let Ok(response) = endpoint.transport.send(ranged(location, range, silence)).await
        && response.status().is_success()
    {
        return Ok(response);
    }
    let url = endpoint.url("blobs", digest).await?;
    let response = endpoint.fetch(ranged(url.clone(), range, silence), digest).await?;
    let elsewhere = Some(response.url()).filter(|location| location.origin() != url.origin());
    endpoint.set_location(digest, elsewhere.cloned());
    Ok(response)
}

async fn read(
    endpoint: &Endpoint,
    blob: &RemoteBlob,
    range: &Range<u64>,
    silence: Duration,
) -> Result<Answer> {
    let mut response = request(endpoint, &blob.digest, range, silence).await?;
    let from = response.url().clone();
    if header(&response, CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(fault(&from, "sends a blob in an encoding that was not asked for"));
    }
    if response.status() != StatusCode::PARTIAL_CONTENT {
        if response.content_length().is_some_and(|length| length != blob.size) {
            return Err(another_size(&from));
        }
        return Ok(Answer::Whole(response.into()));
    }
    let wrong = || fault(&from, "sends another range of a blob than was asked for");
    let (sent, size) = content_range(&response).ok_or_else(wrong)?;
    if size.is_some_and(|size| size != blob.size) {
        return Err(another_size(&from));
    }
    let wanted = usize::try_from(range.end - range.start).ok().filter(|_| sent == *range);
    let wanted = wanted.ok_or_else(wrong)?;
    let mut bytes = BytesMut::with_capacity(wanted);
    while let Some(chunk) = next_chunk(&mut response, silence).await? {
        if chunk.len() > wanted - bytes.len() {
            return Err(wrong());
        }
        bytes.extend_from_slice(&chunk);
    }
    if bytes.len() == wanted { Ok(Answer::Range(bytes.freeze())) } else { Err(wrong()) }
}

/// `bytes FIRST-LAST/SIZE`, where the size may be `*`.
fn content_range(response: &Response) -> Option<(Range<u64>, Option<u64>)> {
    let (range, size) = header(response, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let size = if size == "*" { None } else { Some(size.parse().ok()?) };
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size))
}

fn another_size(from: &Url) -> RegistryError {
    fault(from, "has a blob of another size than its image says")
}
