//! The names of the fields that the sidecar reads or writes. A head is searched for them once.

macro_rules! names {
    ($($name:ident $text:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Name {
            Other,
            $($name),*
        }

        impl Name {
            const KNOWN: &[Self] = &[$(Self::$name),*];

            pub const fn text(self) -> &'static [u8] {
                match self {
                    Self::Other => b"",
                    $(Self::$name => $text),*
                }
            }
        }
    };
}

names! {
    Authorization b"Authorization"
    Connection b"Connection"
    ContentLength b"Content-Length"
    ContentType b"Content-Type"
    Cookie b"Cookie"
    Date b"Date"
    Expect b"Expect"
    Forwarded b"Forwarded"
    Host b"Host"
    Http2Settings b"HTTP2-Settings"
    KeepAlive b"Keep-Alive"
    ProxyAuthorization b"Proxy-Authorization"
    ProxyConnection b"Proxy-Connection"
    Referer b"Referer"
    SetCookie b"Set-Cookie"
    Te b"TE"
    TransferEncoding b"Transfer-Encoding"
    Upgrade b"Upgrade"
    UserAgent b"User-Agent"
    XForwardedFor b"X-Forwarded-For"
    XForwardedHost b"X-Forwarded-Host"
    XForwardedProto b"X-Forwarded-Proto"
    XRealIp b"X-Real-IP"
    XRequestId b"X-Request-Id"
    XSidegateUser b"X-Sidegate-User"
}

/// It ignores case, and differs among the known names of one length. The text is not empty.
const fn hash(text: &[u8]) -> usize {
    (text[0] as usize + text[text.len() / 2] as usize) % 32
}

/// The only name that a text can be, by its length and its hash.
static CANDIDATES: [[Name; 32]; 20] = {
    let mut table = [[Name::Other; 32]; 20];
    let mut index = 0;
    while index < Name::KNOWN.len() {
        let name = Name::KNOWN[index];
        let text = name.text();
        let slot = &mut table[text.len()][hash(text)];
        assert!(matches!(slot, Name::Other), "two names share a slot");
        *slot = name;
        index += 1;
    }
    table
};

impl Name {
    #[inline]
    pub fn of(text: &[u8]) -> Self {
        let Some(row) = CANDIDATES.get(text.len()).filter(|_| !text.is_empty()) else {
            return Self::Other;
        };
        match row[hash(text)] {
            Self::Other => Self::Other,
            // The usual spelling is quicker to compare.
            name if text == name.text() || text.eq_ignore_ascii_case(name.text()) => name,
            _ => Self::Other,
        }
    }

    pub(super) const fn bit(self) -> u32 {
        1 << self as u32
    }

    /// It concerns one connection, so it is never passed on.
    pub fn is_hop_by_hop(self) -> bool {
        matches!(
            self,
            Self::Connection
                | Self::KeepAlive
                | Self::ProxyConnection
                | Self::Te
                | Self::TransferEncoding
                | Self::Upgrade
        )
    }
}
