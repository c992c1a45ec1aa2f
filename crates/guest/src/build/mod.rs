//! What a build or a copy does to a guest, with no help from a program of the image.
#![forbid(unsafe_code)]

pub(crate) mod archive;
mod import;
pub(crate) mod pack;
pub(crate) mod place;
mod step;
pub(crate) mod streams;
mod users;

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use aenv_types::build::guest::{Call, PATH, STAGING_DIR};
use hyper::StatusCode;

pub use self::step::end_processes;
use self::streams::BodyReader;
use crate::boot::mounts::on_image_alone;
use crate::context::Context;
use crate::wire::{self, Fault, Request, Response, Result, to_json};

pub const PREFIX: &str = "/aenv/build/";
const MOST_CALL_BYTES: u64 = 1 << 20;

enum Reply {
    Json(Vec<u8>),
    Bundle(pack::Sources),
}

pub async fn call(context: Arc<Context>, request: Request) -> Response {
    // These calls end every process and edit `/etc`, which only a guest's own agent may do.
    if request.uri().path() != PATH || context.root != Path::new("/") {
        return wire::failure(StatusCode::NOT_FOUND, "the agent has no such route");
    }
    let mut body = BodyReader::new(request.into_body());
    let answer = move || {
        let reply = answer(&context, &mut body);
        // The host hears a refusal only once it has sent everything.
        let _ = std::io::copy(&mut body, &mut std::io::sink());
        reply
    };
    match wire::blocking(answer).await {
        Ok(Reply::Json(json)) => wire::typed("application/json", wire::Body::whole(json)),
        Ok(Reply::Bundle(sources)) => {
            let tar = streams::written_by(|out| match sources {
                pack::Sources::Matched(..) => on_image_alone(|| sources.write(out))?,
                _ => sources.write(out),
            });
            wire::typed("application/x-tar", tar)
        }
        Err(fault) => fault.plain(),
    }
}

fn answer(context: &Context, body: &mut BodyReader) -> Result<Reply> {
    let mut line = Vec::new();
    let read = body.by_ref().take(MOST_CALL_BYTES).read_until(b'\n', &mut line);
    read.map_err(|error| Fault::internal(&error))?;
    let json = match serde_json::from_slice(&line).map_err(|error| Fault::internal(&error))? {
        Call::Place(placement) if placement.destination.starts_with(STAGING_DIR) => {
            to_json(&place::place(context, &placement, body)?)
        }
        Call::Place(placement) => {
            to_json(&on_image_alone(|| place::place(context, &placement, body)).at("open", "/")??)
        }
        Call::Pack(patterns, filter) => {
            let found = on_image_alone(|| pack::Sources::find(&patterns, &filter));
            return found.at("open", "/")?.map(Reply::Bundle);
        }
        Call::Enter { user, workdir, mounts } => {
            to_json(&step::enter(context.purpose, &user, workdir.as_deref(), &mounts)?)
        }
        Call::Leave(entered) => to_json(&step::leave(&entered)?),
        Call::AddUser(user) => to_json(&users::add(&user)?),
        Call::Export(path) => return pack::Sources::whole(&path).map(Reply::Bundle),
        Call::Import(path) => to_json(&import::import(path.as_ref(), body)?),
    };
    Ok(Reply::Json(json))
}

trait At<T> {
    /// `action` follows "cannot" and takes the path as its object.
    fn at(self, action: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| Fault::io(action, path.as_ref(), &error.into()))
    }
}
