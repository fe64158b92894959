//! A plain HTTP/1 client that sends exactly the bytes that it is given, from any loopback address.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
};

use socket2::{Domain, Socket, Type};

use crate::wait::PATIENCE;

/// A request or a response, with lower-case header names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(String, String)>,
}

fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line)?;
    let line = line.strip_suffix(b"\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(line.iter().map(|&byte| char::from(byte)).collect())
}

fn read_fields(reader: &mut impl BufRead) -> io::Result<Vec<(String, String)>> {
    let mut fields = Vec::new();
    while let Some((name, value)) = read_line(reader)?.split_once(':') {
        fields.push((name.to_lowercase(), value.trim().to_owned()));
    }
    Ok(fields)
}

impl Message {
    pub fn read_head(reader: &mut impl BufRead) -> io::Result<Self> {
        Ok(Self {
            first_line: read_line(reader)?,
            headers: read_fields(reader)?,
            ..Self::default()
        })
    }

    /// A body that is cut short is an error.
    pub fn read_body(&mut self, reader: &mut impl BufRead) -> io::Result<()> {
        let append = |body: &mut Vec<u8>, reader: &mut dyn Read, length: usize| {
            let start = body.len();
            body.resize(start + length, 0);
            reader.read_exact(&mut body[start..])
        };
        if self.header("transfer-encoding").is_some() {
            while let length @ 1.. =
                usize::from_str_radix(&read_line(reader)?, 16).map_err(io::Error::other)?
            {
                append(&mut self.body, reader, length)?;
                read_line(reader)?;
            }
            self.trailers = read_fields(reader)?;
        } else if let Some(length) =
            self.header("content-length").map(|length| length.parse().unwrap())
        {
            append(&mut self.body, reader, length)?;
        } else if self.first_line.starts_with("HTTP/") {
            reader.read_to_end(&mut self.body)?;
        }
        Ok(())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers
            .iter()
            .filter(|(found, _)| found == name)
            .map(|(_, value)| value.as_str())
            .collect()
    }

    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn target(&self) -> &str {
        self.first_line.split(' ').nth(1).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

pub struct Connection(pub BufReader<TcpStream>);

impl Connection {
    pub fn open(to: SocketAddr) -> Self {
        Self::try_open(to, None).unwrap()
    }

    pub fn from(source: &str, to: SocketAddr) -> Self {
        Self::try_open(to, Some(source.parse().unwrap())).unwrap()
    }

    pub fn try_open(to: SocketAddr, source: Option<IpAddr>) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        source.iter().try_for_each(|&source| socket.bind(&SocketAddr::new(source, 0).into()))?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(&to.into())?;
        Ok(Self(BufReader::new(socket.into())))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn head(&mut self) -> Message {
        Message::read_head(&mut self.0).unwrap()
    }

    pub fn try_send(&mut self, request: impl AsRef<[u8]>) -> io::Result<Message> {
        self.0.get_mut().write_all(request.as_ref())?;
        let mut response = Message::read_head(&mut self.0)?;
        if !request.as_ref().starts_with(b"HEAD ")
            && !matches!(response.status(), 100 | 101 | 204 | 304)
        {
            response.read_body(&mut self.0)?;
        }
        Ok(response)
    }

    #[track_caller]
    pub fn send(&mut self, request: impl AsRef<[u8]>) -> Message {
        self.try_send(request).unwrap()
    }

    #[track_caller]
    pub fn get(&mut self, target: &str, headers: &[&str]) -> Message {
        self.send(request("GET", target, headers, ""))
    }

    /// As a trusted proxy would ask for a client.
    #[track_caller]
    pub fn get_for(&mut self, client: &str, target: &str) -> Message {
        self.get(target, &[&format!("X-Forwarded-For: {client}")])
    }

    /// Reads and drops what is left. False if the other side keeps the connection open.
    pub fn is_closed(&mut self) -> bool {
        !io::copy(&mut self.0, &mut io::sink())
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

pub fn request(method: &str, target: &str, headers: &[&str], body: &str) -> String {
    let host = if headers.iter().any(|header| header.starts_with("Host:")) {
        ""
    } else {
        "Host: shop.example\r\n"
    };
    let length =
        if body.is_empty() { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    format!("{method} {target} HTTP/1.1\r\n{host}{length}{headers}\r\n{body}")
}

#[track_caller]
pub fn get(address: SocketAddr, target: &str) -> Message {
    Connection::open(address).get(target, &[])
}

/// The value of one series, written with its labels.
#[track_caller]
pub fn metric(address: SocketAddr, series: &str) -> f64 {
    let text = get(address, "/metrics").text();
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in\n{text}")).parse().unwrap()
}
