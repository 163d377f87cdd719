//! A registry's login, from the environment or from where `docker login` keeps it.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::reference::{DOCKER_HUB, canonical_registry};

const VARIABLE: &str = "MAYFLY_REGISTRY_AUTH";
/// What Docker calls its Hub in these files.
const HUB_KEY: &str = "https://index.docker.io/v1/";
/// The user whose password is an OAuth refresh token.
const TOKEN_USER: &str = "<token>";

#[derive(Clone, Deserialize)]
pub struct Login {
    #[serde(rename = "Username")]
    pub user: String,
    #[serde(rename = "Secret")]
    pub password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Stored>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Login {
    /// This names no registry, so it is offered only to one that has turned an anonymous caller away.
    pub fn from_env() -> Result<Option<Self>> {
        let pair = env::var(VARIABLE).ok().filter(|pair| !pair.is_empty());
        pair.map(|pair| {
            Self::split(&pair).with_context(|| format!("write {VARIABLE} as USER:PASSWORD"))
        })
        .transpose()
    }

    pub fn from_docker(registry: &str) -> Result<Option<Self>> {
        let folder =
            env::var_os("DOCKER_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        let Some(folder) = folder.or_else(|| Some(env::home_dir()?.join(".docker"))) else {
            return Ok(None);
        };
        let path = folder.join("config.json");
        let login = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => text.map_err(Into::into).and_then(|text| Self::in_config(&text, registry)),
        };
        login
            .with_context(|| format!("can't take the login for {registry} from {}", path.display()))
    }

    pub fn refresh_token(&self) -> Option<&str> {
        (self.user == TOKEN_USER).then_some(&self.password)
    }

    fn in_config(text: &str, registry: &str) -> Result<Option<Self>> {
        let text = text.trim_start_matches('\u{feff}').trim();
        // serde's own message could quote a password.
        let config = match serde_json::from_str(text) {
            Ok(config) => config,
            Err(_) if text.is_empty() => DockerConfig::default(),
            Err(error) => bail!("line {} is not as Docker writes it", error.line()),
        };
        let is_ours = |key: &String| {
            let address = key.split_once("://").map_or(&**key, |(_, address)| address);
            address.split('/').next().is_some_and(|host| canonical_registry(host) == registry)
        };
        let helper = config.cred_helpers.iter().find(|(key, _)| is_ours(key));
        let helper = helper.map_or(&config.creds_store, |(_, helper)| helper);
        let server = if registry == DOCKER_HUB { HUB_KEY } else { registry };
        if !helper.is_empty()
            && let Some(login) = Self::from_helper(helper, server)?
        {
            return Ok(Some(login));
        }
        let stored = config.auths.into_iter().filter(|(key, _)| is_ours(key));
        stored.filter_map(|(_, stored)| stored.login().transpose()).next().transpose()
    }

    fn from_helper(name: &str, server: &str) -> Result<Option<Self>> {
        let program = format!("docker-credential-{name}");
        let mut helper = Command::new(&program);
        helper.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut helper = match helper.spawn() {
            // A config that outlived its Docker must not stop a public image from being pulled.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            started => started.with_context(|| format!("can't run {program}"))?,
        };
        let _may_not_read_it =
            helper.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
        let output = helper.wait_with_output()?;
        if !output.status.success() {
            let said =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            ensure!(
                said.contains("credentials not found"),
                "{program} failed: {:.300}",
                said.trim()
            );
            return Ok(None);
        }
        let login = serde_json::from_slice::<Self>(&output.stdout).ok();
        let login = login.with_context(|| format!("{program} did not print a login"))?;
        Ok(Some(login).filter(|login| !login.password.is_empty()))
    }

    fn split(pair: &str) -> Option<Self> {
        let (user, password) = pair.trim_end_matches(['\r', '\n']).split_once(':')?;
        Some(Self { user: user.into(), password: password.into() })
    }
}

impl Stored {
    fn login(self) -> Result<Option<Login>> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Login { user: TOKEN_USER.into(), password: self.identitytoken }));
        }
        if self.auth.is_empty() {
            let login = Login { user: self.username, password: self.password };
            return Ok(Some(login).filter(|login| !login.user.is_empty()));
        }
        let pair =
            BASE64_STANDARD.decode(self.auth).ok().and_then(|pair| String::from_utf8(pair).ok());
        let login = pair.and_then(|pair| Login::split(&pair));
        login.context("its `auth` is not USER:PASSWORD in base64").map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = r#"{"credsStore": "never-installed", "auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "r.test:5000": {"username": "port", "password": "c"},
            "https://r.test": {"auth": "eDp5", "identitytoken": "d"},
            "empty.test": {}
        }}"#;
        let login = |registry| {
            let login = Login::in_config(config, registry).unwrap();
            login.map(|Login { user, password }| format!("{user} {password}")).unwrap_or_default()
        };
        assert_eq!(
            ["docker.io", "r.test:5000", "r.test", "empty.test", "r.test.other"].map(login),
            ["hub a:b", "port c", "<token> d", "", ""]
        );
        let refusal = Login::in_config(r#"{"auths": "sesame"}"#, "r.test").err().unwrap();
        assert!(!format!("{refusal:#}").contains("sesame"));
    }
}
