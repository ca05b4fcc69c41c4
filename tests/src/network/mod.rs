//! A small internet on loopback, and a home whose gateway knows no other.
//!
//! Every name under `.test` resolves to 127.0.0.1. In flags, scripts and settings, these stand for ports:
//!
//! | Variable | Server |
//! |---|---|
//! | `$TLS` | HTTPS, by HTTP/2 or HTTP/1.1 |
//! | `$OLD` | HTTPS, by HTTP/1.1 only |
//! | `$BAD` | HTTPS with a certificate that nobody trusts |
//! | `$PLAIN` | HTTP |
//! | `$RAW` | A listener whose connections the test accepts by hand |

mod audit;
pub mod aws;
mod certificates;
mod namespace;
mod port;
mod probe;
mod proxy;
mod resolver;
mod routes;
mod web;

use std::fs;

pub use audit::Log;
pub use namespace::Namespace;
pub use port::Port;
pub use probe::Probe;
pub use proxy::Proxy;
pub use resolver::Resolver;
use tokio::runtime::Runtime;
pub use web::{SeenRequest, Web};

use crate::{Cmd, Home, Sandbox};

/// A secret's value, whose base64, percent and JSON forms all differ from it.
pub const TOKEN: &str = "tok/5e+c7\"e7=Zq9xKw2Lm8Vb4Nd";

/// It trusts the gateway's CA alone, since the whole bundle is slow to load under emulation.
const CURL: &str = "curl -sS --cacert /usr/local/share/ca-certificates/airlock.crt";

pub struct Network {
    pub home: Home,
    pub web: Web,
    pub resolver: Resolver,
    pub proxy: Proxy,
    pub raw: Port,
    _servers: Runtime,
}

impl Network {
    pub fn start() -> Self {
        Self::around(Home::fresh())
    }

    pub fn around(home: Home) -> Self {
        let servers = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let servers = servers.unwrap();
        let web = servers.block_on(Web::start());
        let resolver = servers.block_on(Resolver::start());
        let proxy = servers.block_on(Proxy::start());
        fs::write(home.path().join("test-ca.pem"), &web.authority).unwrap();
        let network = Self { home, web, resolver, proxy, raw: Port::on("127.0.0.1:0"), _servers: servers };
        network.configure("private = ['127.0.0.1']");
        network
    }

    /// Replaces the `[egress]` settings, apart from the resolver and the trusted root.
    pub fn configure(&self, settings: &str) {
        let resolver = self.resolver.address;
        let settings = self.fill(settings);
        self.home
            .configure(&format!("[egress]\nca_files = ['test-ca.pem']\ndns = ['{resolver}']\n{settings}\n"));
    }

    fn ports(&self) -> impl Iterator<Item = (&'static str, u16)> {
        self.web.ports.into_iter().chain([("RAW", self.raw.number())])
    }

    /// Puts the ports in place of their variables.
    pub fn fill(&self, text: &str) -> String {
        self.ports()
            .fold(text.into(), |text, (name, port)| text.replace(&format!("${name}"), &port.to_string()))
    }

    /// Adds flags, whose values may hold spaces: `--allow GET api.test:$TLS/v1 --secret KEY`.
    pub fn with(&self, cmd: Cmd, flags: &str) -> Cmd {
        let flags = self.fill(&format!(" {flags}"));
        flags.split(" --").skip(1).fold(cmd, |cmd, flag| match flag.trim().split_once(' ') {
            Some((name, value)) => cmd.arg(format!("--{name}")).arg(value),
            None => cmd.arg(format!("--{}", flag.trim())),
        })
    }

    /// Its commands get the ports' variables, and `$CURL`.
    #[track_caller]
    pub fn sandbox(&self, flags: &str) -> Sandbox {
        let create = self.home.airlock("create -e").arg(format!("CURL={CURL}"));
        let create = self.ports().fold(create, |cmd, (name, port)| cmd.words(&format!("-e {name}={port}")));
        Sandbox { home: self.home.clone(), id: self.with(create, flags).ok() }
    }

    /// `airlock egress set ID FLAGS`
    #[track_caller]
    pub fn set(&self, sandbox: &Sandbox, flags: &str) {
        self.with(sandbox.airlock("egress set"), flags).ok();
    }

    /// `airlock secret set NAME FLAGS`, with the value on stdin.
    #[track_caller]
    pub fn secret(&self, name: &str, flags: &str, value: &str) {
        self.with(self.home.airlock("secret set").arg(name), flags).input(value).ok();
    }
}
