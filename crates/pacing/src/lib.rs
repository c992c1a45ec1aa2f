//! A stream over another one, with a limit on how much is in flight each way.
//!
//! The host talks to a guest under gVisor through `runsc`'s port forwarding, whose connections
//! survive a checkpoint. That proxy loses bytes or crashes the guest if too many wait in it, and
//! closes both directions when one ends. So the host and the agent both [`wrap`] it.
//!
//! A frame is a length of two bytes, and that many bytes. An empty one ends its direction.
#![forbid(unsafe_code)]

use std::io::{self, ErrorKind};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::{Notify, Semaphore, mpsc};

/// How many bytes of frames a side may have sent that are not yet acknowledged.
#[derive(Clone, Copy, Debug)]
pub struct Window(usize);

/// The proxy drops the rest of a write that its buffer of 1 MiB only partly takes.
pub const FROM_HOST: Window = Window(48 * ACK_BYTES);
/// The proxy panics if more waits for it than the 16 KiB that it reads at once.
pub const FROM_GUEST: Window = Window(2 * ACK_BYTES);

const HEAD_BYTES: usize = 2;
const FRAME_BYTES: usize = 16_000;
const ACK_BYTES: usize = 8000;
/// In place of a length, it acknowledges [`ACK_BYTES`].
const ACK: u16 = u16::MAX;
/// In place of a length, it acknowledges the empty frame. Closing before that could lose data.
const FINISHED: u16 = u16::MAX - 1;

/// Returns the stream, and the work that carries it over `wire` until both directions have ended.
/// If the wire breaks, the stream ends once `on_break` has.
pub fn wrap(
    wire: impl AsyncRead + AsyncWrite,
    window: Window,
    on_break: impl Future<Output = ()>,
) -> (DuplexStream, impl Future<Output = io::Result<()>>) {
    let (outer, mut inner) = tokio::io::duplex(4 * FRAME_BYTES);
    let work = async move {
        let carried = carry(&mut inner, wire, window).await;
        if carried.is_err() {
            on_break.await;
        }
        carried
    };
    (outer, work)
}

async fn carry(
    plain: &mut DuplexStream,
    wire: impl AsyncRead + AsyncWrite,
    Window(most): Window,
) -> io::Result<()> {
    let ((mut plain_in, mut plain_out), (wire_in, mut wire_out)) =
        (tokio::io::split(plain), tokio::io::split(wire));
    let (window, finished) = (&Semaphore::new(most), &Notify::new());
    let (to_plain, mut received) = mpsc::unbounded_channel::<Vec<u8>>();
    // A peer that sends more than any window allows is cut off.
    let space = &Semaphore::new(FROM_HOST.0);
    let (frames, mut outgoing) = mpsc::unbounded_channel::<Vec<u8>>();
    let acks = frames.clone();

    let send = async move {
        let mut buffer = vec![0; FRAME_BYTES];
        loop {
            drop(window.acquire_many(64).await.map_err(io::Error::other)?);
            let room = FRAME_BYTES.min(window.available_permits() - HEAD_BYTES);
            let length = plain_in.read(&mut buffer[..room]).await?;
            window.forget_permits(HEAD_BYTES + length);
            let head = u16::try_from(length).map_err(io::Error::other)?.to_be_bytes();
            frames.send([&head, &buffer[..length]].concat()).map_err(io::Error::other)?;
            if length == 0 {
                finished.notified().await;
                return Ok(());
            }
        }
    };
    let deliver = async move {
        let mut owed = 0;
        loop {
            let bytes = received.recv().await.ok_or(ErrorKind::UnexpectedEof)?;
            if bytes.is_empty() {
                break;
            }
            plain_out.write_all(&bytes).await?;
            space.add_permits(HEAD_BYTES + bytes.len());
            owed += HEAD_BYTES + bytes.len();
            if owed >= ACK_BYTES {
                acks.send(ACK.to_be_bytes().repeat(owed / ACK_BYTES)).map_err(io::Error::other)?;
                owed %= ACK_BYTES;
            }
        }
        plain_out.shutdown().await?;
        acks.send(FINISHED.to_be_bytes().into()).map_err(io::Error::other)
    };
    let write = async {
        while let Some(frame) = outgoing.recv().await {
            wire_out.write_all(&frame).await?;
        }
        Ok(())
    };
    // It never waits for the reader of the stream, so acknowledgements always get through.
    let read = async move {
        let mut wire_in = BufReader::with_capacity(2 * FRAME_BYTES, wire_in);
        while let Ok(head) = wire_in.read_u16().await {
            match head {
                ACK if window.available_permits() < most => window.add_permits(ACK_BYTES),
                FINISHED => finished.notify_one(),
                length => {
                    let (mut bytes, size) =
                        (vec![0; length.into()], HEAD_BYTES + usize::from(length));
                    let is_whole = bytes.len() <= FRAME_BYTES
                        && space.forget_permits(size) == size
                        && wire_in.read_exact(&mut bytes).await.is_ok();
                    if !is_whole || to_plain.send(bytes).is_err() {
                        break;
                    }
                }
            }
        }
        // Each of the others now ends, once it has done what it can.
        drop(to_plain);
        window.close();
        finished.notify_one();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = read => never,
        done = async { tokio::try_join!(send, deliver, write) } => done.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(
        wire: DuplexStream,
        window: Window,
    ) -> (DuplexStream, tokio::task::JoinHandle<io::Result<()>>) {
        let (stream, work) = wrap(wire, window, async {});
        (stream, tokio::spawn(work))
    }

    #[tokio::test]
    async fn bytes_arrive_whole_and_each_direction_ends_by_itself() {
        let (near, far) = tokio::io::duplex(1000);
        let ((mut near, near_work), (mut far, far_work)) =
            (end(near, FROM_HOST), end(far, FROM_GUEST));
        let sent: Vec<u8> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
        let echo = async {
            let mut all = Vec::new();
            far.read_to_end(&mut all).await.unwrap();
            far.write_all(&all).await.unwrap();
            drop(far);
        };
        let ask = async {
            near.write_all(&sent).await.unwrap();
            near.shutdown().await.unwrap();
            let mut echoed = Vec::new();
            near.read_to_end(&mut echoed).await.unwrap();
            echoed
        };
        assert!(tokio::join!(echo, ask).1 == sent);
        near_work.await.unwrap().unwrap();
        far_work.await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn a_peer_that_acknowledges_nothing_is_sent_no_more_than_the_proxy_can_take() {
        for (window, limit) in [(FROM_HOST, 512 << 10), (FROM_GUEST, 16 << 10)] {
            let (near, mut far) = tokio::io::duplex(8 << 20);
            let (mut near, _work) = end(near, window);
            tokio::spawn(async move { near.write_all(&vec![1; 4 << 20]).await });
            far.read_exact(&mut vec![0; limit / 2]).await.unwrap();
            let (mut more, patience) = (vec![0; limit / 2], std::time::Duration::from_millis(100));
            assert!(tokio::time::timeout(patience, far.read_exact(&mut more)).await.is_err());
        }
    }
}
