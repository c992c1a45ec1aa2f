// The parts of the server's replies that the dashboard reads. `/openapi.json` describes them whole.

type Labels = Record<string, string>;

interface Caller { team: string; role: "admin" | "user" | "read-only" }

interface Identity { sandboxID: string; templateID: string; alias?: string; metadata: Labels; startedAt: string }

interface Sandbox extends Identity {
  state: "running" | "paused";
  asleep: boolean;
  endAt: string;
  expiresAt?: string;
  cpuCount: number;
  memoryMB: number;
  runtime?: string;
  envdAccessToken?: string;
  lifecycle: { onTimeout: "kill" | "pause" };
}

interface End extends Identity { endedAt: string; cause: string; fault: string; detail?: string }

interface Run { name: string; running: number; paused: number; leaseSeconds?: number }

interface Command {
  startedAt: string;
  endedAt?: string;
  command?: string;
  user?: string;
  exitCode: number | null;
  error?: string;
  stdout: string;
  stderr: string;
}

interface Disturbance { kind: string; from: string; until: string; detail: string; lasting: boolean }

interface LogEntry { at?: string; timestamp?: string; level: string; message: string }

interface SandboxHistory {
  commands: Command[];
  droppedCommands: number;
  console: string[];
  refused: { at: string; kind: string; to: string }[];
  events: LogEntry[];
}

interface Checkpoint { checkpointID: string; parentID?: string; name?: string; labels: Labels; createdAt: string }

interface Leaf { sandboxID: string; paused: boolean; checkpointID?: string; forkedFrom?: string }

interface Tree { checkpoints: Checkpoint[]; sandboxes: Leaf[]; truncated: boolean }

interface Template {
  templateID: string;
  aliases: string[];
  image: string;
  cpuCount: number;
  memoryMB: number;
  spawnCount: number;
  lastSpawnedAt?: string;
  updatedAt: string;
}

interface TemplateBuild { buildID: string; status: string; tags: string[]; createdAt: string }

type BuildState = string | { ready?: object; failed?: { message: string; hint?: string; output: string[] } };

interface Build { build: string; name: string; state: BuildState; updatedAt: string }

interface Progress { state: BuildState; lines: { kind: string; text: string }[]; length: number }

interface ClusterNode {
  id: string;
  name: string;
  state: string;
  drained: boolean;
  report?: { running: number; waiting: number; room: number; memory_total: number; memory_free: number };
}

interface Store {
  local: { bytes: number };
  pending: { bytes: number };
  free_bytes: number;
  upload_problem?: string;
  cache: { bytes: number; limit_bytes: number; hits: number; misses: number };
  nodes?: Record<string, Store | null>;
}
