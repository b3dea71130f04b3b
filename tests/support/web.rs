//! Just enough HTTP: a client that sends exactly the headers it is given, and an application's endpoint.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use super::free_port;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// `line` is a method and a path.
pub fn request(port: u16, line: &str, headers: &[&str], body: &[u8]) -> Response {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let host = if headers.iter().any(|header| header.starts_with("Host")) {
        String::new()
    } else {
        format!("Host: 127.0.0.1:{port}\r\n")
    };
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head = format!("{line} HTTP/1.1\r\n{host}{headers}Connection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    // A body that is refused is not read to its end.
    let (_, mut answer) = (stream.write_all(&[head.as_bytes(), body].concat()), Vec::new());
    let _ = stream.read_to_end(&mut answer);
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    Response { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

pub struct Service {
    pub port: u16,
}

impl Service {
    /// `answer` gets the path and the request's head, and gives a status and a body.
    pub fn start(answer: impl Fn(&str, &str) -> (u16, Vec<u8>) + Send + Sync + 'static) -> Self {
        let (port, answer) = (free_port(), Arc::new(answer));
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer = answer.clone();
                std::thread::spawn(move || {
                    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    while let Some(first) = lines.next() {
                        let head: Vec<String> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
                        let (status, body) = answer(first.split(' ').nth(1).unwrap(), &head.join("\n"));
                        let _ = (&stream).write_all(
                            &[
                                format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n", body.len()).into_bytes(),
                                body,
                            ]
                            .concat(),
                        );
                    }
                });
            }
        });
        Self { port }
    }
}
