//! What root in a guest could put in its agent's place: a server whose every answer is hostile.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

pub fn run() -> io::Result<()> {
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(false)?;
    for stream in listener.incoming().flatten() {
        std::thread::spawn(move || answer(&stream));
    }
    Ok(())
}

fn answer(mut stream: &TcpStream) -> io::Result<()> {
    let (mut request, mut line) = (BufReader::new(stream), String::new());
    request.read_line(&mut line)?;
    let target = line.split([' ', '?']).nth(1).unwrap_or_default();
    let (head, without_end): (&[u8], &[u8]) = match target {
        "/aenv/init" => (b"200 OK\r\n\r\n", b"x"),
        "/aenv/sync" => (b"500 No\r\nContent-Length: 500000\r\n\r\n", b"\x1b[2J\n"),
        "/filesystem.Filesystem/ListDir" => (b"200 OK\r\nName: ", b"x"),
        "/process.Process/Start" => {
            (b"200 OK\r\nContent-Type: application/connect+json\r\n\r\n\0", b"\xff")
        }
        "/files" => (
            b"307 Go\r\nLocation: /sandboxes\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            b"",
        ),
        "/filesystem.Filesystem/Stat" => {
            (b"200 OK\r\nSet-Cookie: a=b\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", b"")
        }
        _ if target.starts_with("/commands/") => (
            b"404 No\r\nAenv-Fault: platform\r\nConnection: close\r\nContent-Length: 50\r\n\r\n\
              {\"fault\":\"platform\",\"error_code\":\"platform_fault\"}",
            b"",
        ),
        _ => return io::copy(&mut request, &mut io::sink()).map(drop),
    };
    stream.write_all(&[b"HTTP/1.1 ", head].concat())?;
    let flood = without_end.repeat(1 << 16);
    while !flood.is_empty() {
        stream.write_all(&flood)?;
    }
    stream.shutdown(std::net::Shutdown::Write)?;
    io::copy(&mut request, &mut io::sink()).map(drop)
}
