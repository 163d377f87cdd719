//! Calls that are made with one key.

use serde_json::Value;

use super::{Call, eventually, mayfly};

/// A key, and the replicas at which it is used.
#[derive(Clone, Default)]
pub struct User {
    pub urls: String,
    pub key: String,
}

impl User {
    pub fn mayfly(&self, words: &str) -> Call {
        mayfly(words).env("MAYFLY_URL", &self.urls).env("MAYFLY_API_KEY", &self.key)
    }

    #[track_caller]
    pub fn list(&self, words: &str) -> Vec<Value> {
        serde_json::from_str(&self.mayfly(&format!("{words} --json")).ok()).unwrap()
    }

    /// Returns the batch's id.
    #[track_caller]
    pub fn submit(&self, options: &str, file: impl AsRef<[u8]>) -> String {
        self.mayfly(&format!("batch submit {options} -")).given(file).word()
    }

    #[track_caller]
    pub fn status(&self, batch: &str) -> Value {
        self.list(&format!("batch status {batch}")).remove(0)
    }

    /// Waits for all of them.
    #[track_caller]
    pub fn results(&self, batch: &str) -> String {
        self.mayfly(&format!("batch results {batch} --follow")).ok()
    }

    /// The latest.
    #[track_caller]
    pub fn rollout(&self) -> Value {
        self.mayfly("rollout status --json").finish().expect(0).json()
    }

    /// Of the first of the tenant's keys that is listed.
    #[track_caller]
    pub fn key_id(&self, tenant: &str) -> String {
        self.list(&format!("tenant key list {tenant}"))[0]["id"].as_str().unwrap().into()
    }

    pub fn with_key(&self, key: String) -> Self {
        Self { key, ..self.clone() }
    }

    pub fn grant(&self, tenant: &str, privilege: &str) {
        self.mayfly(&format!("tenant grant {tenant} {privilege} --reason tests --expires 1h")).ok();
    }

    /// A new tenant, who may use these emulated workers.
    pub fn tenant(&self, name: &str, options: &str) -> User {
        let key = self.mayfly(&format!("tenant create {name} {options}")).word();
        self.grant(name, "emulated");
        self.with_key(key)
    }

    /// Grants `egress` with these space-separated rules.
    pub fn set_ceiling(&self, tenant: &str, rules: &str) {
        self.grant(tenant, &format!("egress --allow {}", rules.replace(' ', ",")));
    }

    /// `words` are its name and its options.
    pub fn set_secret(&self, words: &str, value: &str) {
        self.mayfly(&format!("secret set {words}")).given(value).ok();
    }

    /// `run` as root, with no command yet.
    pub fn root(&self, options: &str) -> Call {
        self.mayfly(&format!("run --profile root {options}"))
    }

    #[track_caller]
    pub fn sandbox(&self, options: &str) -> Sandbox {
        let printed = self.mayfly(&format!("sandbox create {options}")).ok();
        Sandbox::of(self, printed.strip_suffix('\n').expect("one line"))
    }
}

/// Killed on drop.
pub struct Sandbox {
    owner: User,
    pub id: String,
}

impl Sandbox {
    pub fn of(owner: &User, id: &str) -> Self {
        Self { owner: owner.clone(), id: id.into() }
    }

    pub fn exec(&self, options: &str, script: &str) -> Call {
        self.call("exec", options).script(script)
    }

    /// A subcommand of `sandbox`, on this one.
    pub fn call(&self, verb: &str, options: &str) -> Call {
        self.owner.mayfly(&format!("sandbox {verb} {} {options}", self.id))
    }

    #[track_caller]
    pub fn wait_until(&self, script: &str) {
        eventually(script, || {
            self.exec("", &format!("if {script}; then echo yes; fi")).ok() == "yes\n"
        });
    }

    #[track_caller]
    pub fn wait_for_log(&self, command: &str, text: &str) {
        self.call("logs", &format!("{command} --follow")).spawn().wait_for(text);
    }

    /// Its row of `sandbox list`, or null.
    #[track_caller]
    pub fn listed(&self) -> Value {
        let all = self.owner.list("sandbox list");
        all.into_iter().find(|listed| listed["id"] == self.id).unwrap_or_default()
    }

    #[track_caller]
    pub fn commands(&self) -> Vec<Value> {
        self.owner.list(&format!("sandbox ps {}", self.id))
    }

    #[track_caller]
    pub fn fork(&self, options: &str) -> Vec<Self> {
        let ids = self.call("fork", options).ok();
        ids.lines().map(|id| Self { owner: self.owner.clone(), id: id.into() }).collect()
    }

    pub fn kill(&self) -> Call {
        self.call("kill", "")
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.kill().0.output();
    }
}
