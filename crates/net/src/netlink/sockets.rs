//! Ending a namespace's TCP connections from outside. Numbers are those of `linux/inet_diag.h`.

use std::io;

use super::{DUMP, Message, Socket, attributes};

const LIST: u16 = 20;
const DESTROY: u16 = 21;
const LISTENING: u32 = 1 << 10;
const TIME_WAIT: u32 = 1 << 6;
const ID_LENGTH: usize = 48;

/// Fails every TCP connection of this thread's namespace, whoever holds it.
pub fn abort_connections() -> io::Result<()> {
    let request = |kind, flags, id: &[u8]| {
        let states = !(LISTENING | TIME_WAIT);
        let header = [&[2, 6, 0, 0], &states.to_ne_bytes(), id].concat();
        Message::new(kind, flags, &header, attributes())
    };
    let mut socket = Socket::open(Some(rustix::net::netlink::SOCK_DIAG))?;
    for connection in socket.query(request(LIST, DUMP, &[0; ID_LENGTH]))? {
        let Some(id) = connection.body.get(4..4 + ID_LENGTH) else { continue };
        match socket.execute(&[request(DESTROY, 0, id)]) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
