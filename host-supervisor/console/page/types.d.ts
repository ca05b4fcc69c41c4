// The JSON that src/api sends.

interface Me {
  owner: string;
  is_operator: boolean;
  version: string;
}

interface SandboxRow {
  id: string;
  name: string;
  owner: string;
  state: string;
  template: string;
  labels: string[];
  created_ms: number;
  parent: string | null;
}

interface Sandbox extends SandboxRow {
  cause?: string | null;
  backend: string;
  cpus: number;
  memory_bytes: number;
  disk_bytes: number;
  node: string | null;
  expires_ms: number | null;
  pauses: boolean;
  is_held: boolean;
  wakes: boolean;
  has_workspace: boolean;
}

interface SandboxPage {
  total: number;
  matching: number;
  offset: number;
  page_rows: number;
  sandboxes: SandboxRow[];
}

interface Sample {
  unix_ms: number;
  cpu_percent: number;
  memory_used_bytes: number;
  memory_total_bytes: number;
  disk_used_bytes: number;
  disk_total_bytes: number;
}

interface Activity {
  id: string;
  state: string;
  sample: Sample | null;
}

interface Checkpoint {
  id: string;
  name: string;
  sandbox: string;
  parent: string | null;
  trigger: string | null;
  created_ms: number;
}

type TreeNode = { depth: number } & (
  | ({ kind: "sandbox" } & SandboxRow)
  | ({ kind: "checkpoint" } & Checkpoint)
  | { kind: "removed"; id: string }
);

interface HistoryEntry {
  unix_ms: number;
  kind: string;
  detail: string;
  from_guest: boolean;
  is_trouble: boolean;
}

interface GuestProcess {
  id: string;
  command: string;
  has_ended: boolean;
}

interface FolderEntry {
  name: string;
  encoded: string;
  kind: "folder" | "link" | "file" | "other";
  target: string;
  bytes: number;
  modified_ms: number;
}

interface Folder {
  path: string;
  parents: { name: string; path: string }[];
  entries: FolderEntry[];
  is_cut: boolean;
}

interface Preview {
  name: string;
  text: string | null;
  is_cut: boolean;
}

/** A workspace's file has a patch, and any other a path. */
interface ChangedFile {
  name: string;
  status: "added" | "modified" | "deleted";
  path?: string;
  lines?: [number, number] | null;
  patch?: string;
  is_cut?: boolean;
}

interface Remarks {
  first: { path: string; reason: string }[];
  count: number;
}

interface Workspace {
  result: string;
  dir: string;
  summary: string;
  autorun: Remarks;
  left_out: Remarks;
}

interface Changes {
  files: ChangedFile[];
  is_cut: boolean;
  workspace?: Workspace;
}

interface EgressEntry {
  unix_ms: number;
  kind: string;
  host: string;
  port: number;
  method: string;
  path: string;
  status: number;
  verdict: string;
  rule: string;
  reason: string;
  sent_bytes: number | null;
  received_bytes: number | null;
  secrets: string[];
}

interface Egress {
  allow: string[];
  deny: string[];
  secrets: string[];
  ask: boolean;
  suggested: string[];
  total: number;
  entries: EgressEntry[];
}

interface Waiting {
  sandbox: string;
  name: string;
  rule: string;
  since_ms: number;
  expires_ms: number;
}

interface Template {
  name: string;
  source: string;
  created_ms: number | null;
}

interface Build {
  id: string;
  template: string;
  state: string;
  updated_ms: number;
}

interface Volume {
  id: string;
  name: string;
  owner: string;
  bytes: number;
  used_bytes: number | null;
  node: string | null;
  created_ms: number;
}

interface Secret {
  name: string;
  owner: string;
  hosts: string[];
  service: string | null;
  source: string;
  created_ms: number;
}

interface ClusterNode {
  name: string;
  state: string;
  vmm: string;
  sandboxes: number;
  running: number;
  memory_bytes: number;
  memory_limit_bytes: number;
}

interface Account {
  owner: string;
  lines: { resource: string; used: number; limit: number | null; is_bytes: boolean }[];
}

interface Capacity {
  guest_cpus: number;
  guest_memory_bytes: number;
  guest_memory_limit_bytes: number;
  host_free_memory_bytes: number;
  host_free_disk_bytes: number;
}

interface Health {
  accounts: Account[];
  host?: Capacity;
  fallback_warning?: string | null;
  nodes?: ClusterNode[];
  cluster_error?: string;
}

interface Finding {
  check: string;
  status: string;
  detail: string;
}

// What src/terminal sends.

type Run = [text: string, columns: number, foreground: number, background: number, flags: number];

interface Frame {
  height: number;
  rows: [number, Run[]][];
  cursor: [number, number] | null;
  scrolled: number;
  is_alternate: boolean;
  application_cursor: boolean;
  bracketed_paste: boolean;
  wants_mouse: boolean;
}

// The page's own.

type Child = Node | string | false | null | undefined | Child[];

interface Route {
  path: string[];
  query: URLSearchParams;
}

interface Context {
  me: Me;
  route: Route;
  /** This aborts when the user leaves what was drawn. */
  signal: AbortSignal;
}

interface View {
  title: string;
  content: Child;
  /** Returns true if the view has shown the new route itself. */
  navigate?: (route: Route) => boolean;
}
