//! Reads a PROXY protocol header, version 1 or 2, and not one byte past it.

use std::net::IpAddr;

use ppp::{v1, v2};
use sidegate_shared::target::canonical;
use tokio::{io::AsyncReadExt, net::TcpStream};

const SHORTEST: usize = b"PROXY UNKNOWN\r\n".len();
const LONGEST_V1: usize = 107;

/// The source that the header names. It has none for the proxy's own connections, or for those of another kind than IP.
pub async fn source(socket: &mut TcpStream) -> anyhow::Result<Option<IpAddr>> {
    let mut header = vec![0; SHORTEST];
    socket.read_exact(&mut header).await?;
    let source = if header.starts_with(v2::PROTOCOL_PREFIX) {
        header.push(socket.read_u8().await?);
        header.resize(16 + usize::from(u16::from_be_bytes([header[14], header[15]])), 0);
        socket.read_exact(&mut header[16..]).await?;
        let header = v2::Header::try_from(header.as_slice())?;
        match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => addresses.source_address.into(),
            (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => addresses.source_address.into(),
            _ => return Ok(None),
        }
    } else {
        while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < LONGEST_V1
        {
            let mut ahead = [0; LONGEST_V1];
            let seen = socket.peek(&mut ahead).await?;
            anyhow::ensure!(seen > 0, "it ends too soon");
            let wanted =
                ahead[..seen].iter().position(|&byte| byte == b'\n').map_or(seen, |end| end + 1);
            socket.read_exact(&mut ahead[..wanted]).await?;
            header.extend(&ahead[..wanted]);
        }
        match v1::Header::try_from(header.as_slice())?.addresses {
            v1::Addresses::Tcp4(addresses) => addresses.source_address.into(),
            v1::Addresses::Tcp6(addresses) => addresses.source_address.into(),
            v1::Addresses::Unknown => return Ok(None),
        }
    };
    Ok(Some(canonical(source)))
}
