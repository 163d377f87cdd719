// What each call under /dashboard/api/ answers with. Times are in milliseconds.

export interface Answers {
  session: Session;
  overview: { points: Point[]; tenants: Tenant[]; more_tenants: number };
  nodes: {
    nodes: Node[];
    total: number;
    page: number;
    states: Record<string, number>;
    warm: number;
    pools: Pool[];
  } & Load;
  regions: { regions: Region[] };
  sandboxes: { sandboxes: Sandbox[]; next: string | null; partial: boolean };
  recent: Recent;
  tripwires: Recent & { quarantined: Sandbox[] };
  batches: { batches: Batch[]; next: number | null; partial: boolean };
  batch: { batch: Batch; running: Sandbox[] };
  results: { results: Row[]; next: number; page: number };
  task: Task;
  commands: { commands: Command[]; total: number };
  output: { stdout?: Stream | null; stderr?: Stream | null; missing?: string };
  events: { events: Event[]; cursor: number; done: boolean; dropped: number };
  tour: Omit<Rollout, "steps"> & { legs: (Omit<Rollout, "steps"> & { region: string })[] };
  rollouts: { rollout: Rollout | null; all: Omit<Rollout, "steps">[]; page: number };
}

export interface Session {
  key: string;
  tenant: string;
  scope: "read" | "run" | "admin";
  region: string;
  home: string;
  regions: string[];
}

/** The percentiles are null if no task has ended lately, and for one tenant. */
export interface Point {
  unix_ms: number;
  ended_per_s: number;
  vms: number;
  queued: number;
  p50_ms: number | null;
  p99_ms: number | null;
}

export interface Quota {
  vms: number;
  cpus: number;
  memory_mib: number;
  queued: number;
  storage_mib: number;
}

export interface Tenant {
  name: string;
  in_use: Quota;
  quota: Quota;
  ended: number;
}

export interface Load {
  cpus: [used: number, capacity: number];
  memory_mib: [used: number, capacity: number];
}

export interface Shape {
  template: string;
  cpus: number;
  memory_mib: number;
  profile: string;
}

export interface Pool {
  shape: Shape;
  ready: number;
  workers: number;
}

export interface Node {
  name: string;
  role: string;
  state: string;
  address: string;
  worker: (Load & { vms: number; warm: number; isolation: string | null; kernel: string; labels: string[] }) | null;
}

export interface Region {
  name: string;
  state: string;
  is_home: boolean;
  is_local: boolean;
  trouble: string;
  round_trip_ms: number;
  workers: number;
  free_cpus: number;
  free_memory_mib: number;
  queued: number;
}

export interface Sandbox {
  id: string;
  kind: "task" | "sandbox";
  state: string;
  tenant: string;
  shape: Shape;
  worker: string;
  created_unix_ms: number;
  agent: string;
  allow: string[];
  tags: Record<string, string>;
}

export interface Exit {
  outcome: string;
  exit_code: number | null;
  signal: number | null;
  reason: string;
  truncated: boolean;
  run_ms: number;
}

export interface Result extends Exit {
  attempts: number;
  worker: string;
  kernel: string;
  warm: boolean;
  queue_ms: number;
  start_ms: number;
  denied: { target: string; reason: string }[];
}

export interface Row extends Exit {
  id: string;
  name: string;
  at: number;
  worker: string;
  start_ms: number;
}

export interface Task {
  state: string;
  sandbox: Sandbox | null;
  result: Result | null;
  /** These three are for a batch's task. `at` is its result's place, or where the search for it goes on. */
  batch: string | null;
  name: string | null;
  at: number | null;
  since_unix_ms: number;
}

export interface Command {
  id: string;
  argv: string[];
  started_unix_ms: number;
  exit: Exit | null;
}

export interface Stream {
  text: string;
  /** Which bytes of the whole the text stands for. */
  start: number;
  end: number;
  total: number;
}

export interface Event {
  unix_ms: number;
  kind: string;
  id: string;
  tenant: string;
  worker: string;
  attempt: number;
  argv: string[];
  detail: string;
  action: string;
  outcome?: string;
  exit_code?: number | null;
  since_unix_ms?: number;
  sighting: null | {
    target: string;
    denied: boolean;
    count: number;
    tripwire: string | null;
    severity: string;
    reaction: string;
  };
}

export interface Recent {
  events: Event[];
  /** Older events may be missing. Zero if none is. */
  since_unix_ms: number;
  reading: boolean;
}

export interface Batch {
  id: string;
  state: string;
  tasks: number;
  received: number;
  running: number;
  done: number;
  outcomes: Record<string, number>;
  created_unix_ms: number;
  elapsed_ms: number;
  stuck: string;
}

export interface Tally {
  ended: number;
  crashed: number;
  infra_errors: number;
}

export interface Rollout {
  id: string;
  part: string;
  version: string;
  state: string;
  reason: string;
  max_unavailable: number;
  started_unix_ms: number;
  ended_unix_ms: number;
  before: Tally;
  after: Tally;
  workers: number;
  states: Record<string, number>;
  steps: { worker: string; domain: string; wave: number; from: string; state: string; reason: string }[];
}
