//! Downloading the URL of an `ADD`.
//!
//! The host speaks HTTP and TLS, because the image may have no client and no root certificates. But
//! each connection is made by the step's guest, so it can reach only what a `RUN` could.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use aenv_node::{Route, widest_egress};
use aenv_store::Scratch;
use aenv_types::build::MOST_CONTEXT_BYTES;
use aenv_types::causes;
use aenv_types::network::GATEWAY_ADDRESS;
use chrono::DateTime;
use futures_util::future::select_ok;
use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::{Name, RData, RecordType};
use percent_encoding::percent_decode_str;
use reqwest::header::{LAST_MODIFIED, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use sha2::{Digest, Sha256};
use tar::EntryType;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use super::archive::Member;
use super::calls::while_alive;
use super::error::Result;
use super::guests::Guests;

use super::{Archive, ArchiveError, Disk, Selection, StepError};

const MOST_REDIRECTS: usize = 10;
const MOST_ADDRESSES: usize = 2;
const DNS_PORT: u16 = 53;
const SILENCE_LIMIT: Duration = Duration::from_secs(120);
/// Docker's name for a file whose URL has none.
const UNNAMED: &str = "__unnamed__";

#[derive(Clone, Debug)]
pub struct Download {
    pub url: String,
    /// The SHA-256 that the file must have, in hexadecimal.
    pub checksum: Option<String>,
    pub unpacks: bool,
}

fn refused(problem: impl std::fmt::Display) -> StepError {
    StepError::Refused(format!("cannot download it: {problem}"))
}

/// The error is told without its URL, which may hold a token.
fn failed(error: reqwest::Error) -> StepError {
    refused(causes(&error.without_url()))
}

fn spool(error: std::io::Error) -> StepError {
    ArchiveError::Spool(error).into()
}

impl Download {
    pub(super) async fn fetch(&self, guests: &mut Guests, disk: &Disk) -> Result<Selection> {
        let (host, url) = (guests.builds.host.clone(), Url::parse(&self.url).map_err(refused)?);
        let egress = widest_egress(&host.config.catalog, &guests.team);
        let guest = guests.at(disk, disk).await?;
        guest.set_egress(&egress).await?;
        let stored = while_alive(guest, async {
            let (reply, _connection) = follow(guest.route(), url.clone()).await?;
            store(reply, &host.config.scratch).await
        });
        let (file, member) = stored.await?;

        guest.forget_mirrors().await?;

        let found = hex::encode(member.digest);
        if self.checksum.as_ref().is_some_and(|wanted| *wanted != found) {
            return Err(StepError::Refused(format!(
                "the file has another checksum, sha256:{found}"
            )));
        }
        let path = percent_decode_str(url.path()).decode_utf8_lossy();
        let name = std::path::Path::new(&*path).file_name().unwrap_or(UNNAMED.as_ref());
        Ok(Selection::of(
            Arc::new(Archive::of_file(file, name.into(), member)),
            name.into(),
            name.into(),
        ))
    }
}

/// Returns the last reply, and what carries its connection.
async fn follow(route: &Route, mut url: Url) -> Result<(Response, impl Sized + use<>)> {
    for _ in 0..=MOST_REDIRECTS {
        let address = url.host_str().zip(url.port_or_known_default());
        let (host, port) = address.ok_or_else(|| refused("the URL has no host"))?;
        let addresses = tokio::time::timeout(SILENCE_LIMIT, look_up(route, host)).await;
        let addresses = addresses.ok().flatten().filter(|all| !all.is_empty());
        let addresses = addresses
            .ok_or_else(|| refused(format_args!("the step finds no IPv4 address of {host}")))?;
        let attempts =
            addresses.into_iter().take(MOST_ADDRESSES).map(|it| Box::pin(route.dial_out(it, port)));
        let unreachable = |_| refused(format_args!("the step cannot connect to {host}:{port}"));
        let mut outer = select_ok(attempts).await.map_err(unreachable)?.0;

        let dir = tempfile::tempdir().map_err(spool)?;
        let socket = dir.path().join("socket");
        let listener = UnixListener::bind(&socket).map_err(spool)?;
        let connection = AbortOnDropHandle::new(tokio::spawn(async move {
            copy_bidirectional(&mut listener.accept().await?.0, &mut outer).await
        }));
        let client = Client::builder().unix_socket(socket).redirect(Policy::none());
        let client = client.user_agent("aenv").read_timeout(SILENCE_LIMIT).build();
        let reply = client.map_err(failed)?.get(url.clone()).send().await.map_err(failed)?;

        let location = reply.headers().get(LOCATION).and_then(|it| it.to_str().ok());
        match location.filter(|_| reply.status().is_redirection()) {
            Some(location) => url = url.join(location).map_err(refused)?,
            None if reply.status().is_success() => return Ok((reply, connection)),
            None => return Err(refused(format_args!("{host} answered {}", reply.status()))),
        }
    }
    Err(refused(format_args!("it redirects more than {MOST_REDIRECTS} times")))
}

/// Asks the guest's own resolver, which applies the policy's rules on names.
async fn look_up(route: &Route, host: &str) -> Option<Vec<Ipv4Addr>> {
    if let Ok(address) = host.parse() {
        return Some(vec![address]);
    }
    let mut query = Message::new(0, MessageType::Query, OpCode::Query);
    let query =
        query.add_query(Query::query(Name::from_ascii(host).ok()?, RecordType::A)).to_vec().ok()?;
    let mut resolver = route.dial_out(GATEWAY_ADDRESS, DNS_PORT).await.ok()?;
    resolver
        .write_all(&[&u16::try_from(query.len()).ok()?.to_be_bytes()[..], &query].concat())
        .await
        .ok()?;
    let mut reply = vec![0; resolver.read_u16().await.ok()?.into()];
    resolver.read_exact(&mut reply).await.ok()?;
    let address = |data| if let RData::A(address) = data { Some(address.0) } else { None };
    Some(
        Message::from_vec(&reply)
            .ok()?
            .answers
            .into_iter()
            .filter_map(|it| address(it.data))
            .collect(),
    )
}

async fn store(mut reply: Response, scratch: &Scratch) -> Result<(std::fs::File, Member)> {
    let modified = reply.headers().get(LAST_MODIFIED).and_then(|it| it.to_str().ok());
    let time =
        modified.and_then(|it| DateTime::parse_from_rfc2822(it).ok()?.timestamp().try_into().ok());
    let mut file = tokio::fs::File::from(scratch.file().map_err(spool)?.file);
    let (mut digest, mut size) = (Sha256::new(), 0);
    while let Some(bytes) = reply.chunk().await.map_err(failed)? {
        size += bytes.len() as u64;
        if size > MOST_CONTEXT_BYTES {
            return Err(ArchiveError::TooLarge.into());
        }
        digest.update(&bytes);
        scratch.reserve.check(&file).map_err(spool)?;
        file.write_all(&bytes).await.map_err(spool)?;
    }
    file.flush().await.map_err(spool)?;
    let member = Member {
        kind: EntryType::Regular,
        mode: 0o600,
        owner: (0, 0),
        time: time.unwrap_or(0),
        device: (0, 0),
        target: Default::default(),
        xattrs: Vec::new(),
        number: 0,
        offset: 0,
        size,
        digest: digest.finalize().into(),
    };
    Ok((file.into_std().await, member))
}
