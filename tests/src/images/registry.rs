use std::fs;
use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use super::{Layout, skopeo_copy};
use crate::{Cmd, Folder, Running, eventually};

pub const LOGIN: &str = "user:sesame";
const HTPASSWD: &str = "user:$2b$04$TdffBuaGfF4es2U8jE.Jf.X4JSFe/UB1mycSpCcE9Rjq06akEeola\n";
const LOGIN_IN_BASE64: &str = "dXNlcjpzZXNhbWU=";

/// A registry on loopback. It ends when dropped.
pub struct Registry {
    pub address: String,
    _server: Running,
    /// This folder has a Docker `config.json` with the login, and `cert.pem` if TLS is on.
    pub folder: Folder,
}

impl Registry {
    /// Starts Debian's docker-registry. With `secure`, it requires TLS and the login.
    pub fn real(secure: bool) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let folder = Folder::with("");
        let mut tls = "";
        let mut auth = "";
        if secure {
            fs::write(folder.join("htpasswd"), HTPASSWD).unwrap();
            folder.sh(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
                       -out cert.pem -subj /CN=registry -addext subjectAltName=IP:127.0.0.1,DNS:registry.test \
                       -addext basicConstraints=critical,CA:FALSE",
            );
            tls = "tls: {certificate: cert.pem, key: key.pem}";
            auth = "auth: {htpasswd: {realm: test, path: htpasswd}}";
        }
        let storage = "storage: {filesystem: {rootdirectory: data}}";
        let config = format!("version: 0.1\n{storage}\nhttp: {{addr: '{address}', {tls}}}\n{auth}\n");
        fs::write(folder.join("config.yml"), config).unwrap();
        let serve = Cmd::new("sh").arg("-c").arg("exec docker-registry serve config.yml >log 2>&1");
        let server = folder.inside(serve).start();
        eventually("the registry's start", || TcpStream::connect(&address).is_ok());
        Self::at(address, server, folder)
    }

    /// Serves the layout under any name, to those with a token for the login. See `flaky.py`.
    pub fn flaky(layout: &Layout) -> Self {
        let folder = Folder::with("");
        let serve = Cmd::new("python3").arg("-c").arg(include_str!("flaky.py")).arg(&layout.path);
        let mut server = folder.inside(serve.arg(LOGIN_IN_BASE64)).start();
        Self::at(server.line(), server, folder)
    }

    /// Serves the layout under any name, as its script says. See `scripted.py`.
    pub fn scripted(layout: &Layout) -> Self {
        let folder = Folder::with("echo {} >script.json; touch requests");
        let serve = Cmd::new("python3").arg("-c").arg(include_str!("scripted.py")).arg(&layout.path);
        let mut server = folder.inside(serve).start();
        Self::at(server.line(), server, folder)
    }

    /// Gives a scripted registry a new script, and forgets its requests.
    pub fn script(&self, script: Value) {
        fs::write(self.folder.join("script.json"), script.to_string()).unwrap();
        fs::write(self.folder.join("requests"), "").unwrap();
    }

    /// Returns what a scripted registry was asked: `method`, `url`, `authorization`, `form`, `time` and `status`.
    pub fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.join("requests")).unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn at(address: String, server: Running, folder: Folder) -> Self {
        let config = serde_json::json!({"auths": {&address: {"auth": LOGIN_IN_BASE64}}});
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        Self { address, _server: server, folder }
    }

    /// Pushes an image, and returns its reference.
    pub fn push(&self, flags: &str, from: &str, name: &str) -> String {
        let flags = format!("--dest-tls-verify=false --dest-creds {LOGIN} {flags}");
        let reference = format!("{}/{name}", self.address);
        skopeo_copy(&flags, from, &format!("docker://{reference}")).ok();
        reference
    }

    pub fn logged_in(&self, cmd: Cmd) -> Cmd {
        cmd.env("DOCKER_CONFIG", self.folder.join(""))
    }
}
