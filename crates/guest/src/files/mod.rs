//! The `filesystem.Filesystem` service and `/files`.
//!
//! As in envd, the agent acts as root. A request's user says where relative paths start and who
//! owns what is created. Whatever reads or changes a file gets there by [`crate::links`].
#![forbid(unsafe_code)]

mod download;
mod entry;
mod metadata;
mod multipart;
mod tree;
mod upload;
mod watch;
mod watchers;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::download::download;
pub use self::upload::upload;
use self::watch::{Event, Watch};
pub use self::watchers::Watchers;
use crate::context::{Caller, Context};
use crate::wire::connect::{self, Call, Empty, Frames};
use crate::wire::{self, Request, Response, Result};

pub const SERVICE: &str = "/filesystem.Filesystem/";

/// The fields of every request. Each method reads its own.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Query {
    path: String,
    source: String,
    destination: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "allow_network_mounts")]
    allow_network_mounts: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Reply {
    Entry(Box<entry::Entry>),
    Entries(Vec<entry::Entry>),
    WatcherId(String),
    Events(Vec<Event>),
    #[serde(untagged)]
    Nothing(Empty),
}

impl Reply {
    fn entry(entry: entry::Entry) -> Self {
        Self::Entry(Box::new(entry))
    }
}

pub async fn call(watchers: &Watchers, context: Arc<Context>, request: Request) -> Response {
    let method = request.uri().path()[SERVICE.len()..].to_owned();
    let work: fn(&Caller<'_>, &Query) -> Result<Reply> = match &*method {
        "Stat" => |caller, query| tree::stat(caller, &query.path).map(Reply::entry),
        "MakeDir" => |caller, query| tree::make_dir(caller, &query.path).map(Reply::entry),
        "Move" => |caller, q| tree::rename(caller, &q.source, &q.destination).map(Reply::entry),
        "ListDir" => |caller, q| tree::list(caller, &q.path, q.depth).map(Reply::Entries),
        "Remove" => |caller, q| tree::remove(caller, &q.path).map(|()| Reply::Nothing(Empty {})),
        "WatchDir" => {
            return connect::streaming(request, async |call| watch_dir(context, call).await).await;
        }
        "CreateWatcher" | "GetWatcherEvents" | "RemoveWatcher" => {
            let answer = async |call| poll(watchers, context, &method, call).await;
            return connect::unary(request, answer).await;
        }
        _ => return connect::unknown_method(&request),
    };
    connect::unary(request, async |mut call| {
        let query = call.message().await?;
        as_caller(context, call.user, move |caller| work(caller, &query)).await
    })
    .await
}

async fn as_caller<T: Send + 'static>(
    context: Arc<Context>,
    user: Option<String>,
    work: impl FnOnce(&Caller<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    wire::blocking(move || work(&context.caller(user.as_deref())?)).await
}

async fn watch_dir(context: Arc<Context>, mut call: Call) -> Result<wire::Body> {
    let query = call.only_message().await?;
    let watch = as_caller(context, call.user, move |caller| Watch::new(caller, &query)).await?;
    let mut first = Frames::default();
    first.push(&[br#"{"start":{}}"#]);
    Ok(connect::stream(first, watchers::Watcher::start(watch)?, call.pace))
}

async fn poll(
    watchers: &Watchers,
    context: Arc<Context>,
    method: &str,
    mut call: Call,
) -> Result<Reply> {
    let query: Query = call.message().await?;
    match method {
        "CreateWatcher" => {
            let watch = as_caller(context, call.user, move |caller| Watch::new(caller, &query));
            watchers.add(watch.await?).map(Reply::WatcherId)
        }
        "GetWatcherEvents" => watchers.events(&query.watcher_id).await.map(Reply::Events),
        _ => watchers.remove(&query.watcher_id).map(|()| Reply::Nothing(Empty {})),
    }
}
