// The replies of /api/v1, as far as the pages read them. /api/v1/openapi.json has them whole.

/**
 * @typedef {Record<string, any>} Settings A table of the config file, key for key.
 * @typedef {{ revision: string, path: string, read_only: boolean, files_root: string,
 *   error: string | null, outdated: string[] }} Config
 * @typedef {{ revision: string, started: string[], restarted: string[], warnings: string[] }} Change
 * @typedef {{ message: string, needs_action: boolean, since: string }} Trouble
 * @typedef {{ subject: string, ok: boolean, cause: string | null, error: string | null }} TestResult
 * @typedef {{ name: string, type: string, path?: string, nullable?: boolean, pattern?: string }} Column
 * @typedef {{ columns: Column[], rows: (string | null)[][] }} Rows
 * @typedef {{ name: string, kind: string, target?: string, used_by: string[], columns: Column[] }} Schema
 */

/**
 * @typedef {{ at: string, what: string }} Action
 * @typedef {{ kind: string, message: string }} Notice
 * @typedef {{ files: number, size_bytes: number, snapshots: number, last_upkeep_at: string | null }} TableStatus
 * @typedef {{ name: string, address: string, state: string, error: Trouble | null, accepted: number,
 *   delivered: number, dead_letters: number, discarded: number, lost: number, pending: number,
 *   forwarded: number, table: TableStatus | null, notices: Notice[],
 *   no_rows: number, filtered: number, stale: number,
 *   rows: number, rescued: number, late_rows: number, held: number, watermark: string | null,
 *   open_windows: number, next_window_end: string | null, actions: Action[] }} Lane
 * @typedef {{ state: string, error: Trouble | null, received: number, duplicates: number,
 *   source: { state: string, error: Trouble | null, lag: number | null }, notices: Notice[],
 *   spool: { size_bytes: number, held_by: string | null, actions: Action[] }, targets: Lane[] }} Status
 * @typedef {{ message: string, place: string, at: string, is_current: boolean, needs_action: boolean }} LastError
 * @typedef {{ name: string, is_trigger: boolean, is_draining: boolean, from: string | null, mode: string | null,
 *   spool_max_bytes: number | null, status: Status, rate: number, backlog: number, dead_letters: number,
 *   oldest_undelivered_seconds: number | null, last_error: LastError | null,
 *   history: { rate: number[], backlog: number[] } }} Consumer
 * @typedef {{ queued: number, running: number, waiting: Record<string, number>, unreported: number,
 *   error: Trouble | null, schedules: Schedule[] }} JobsStatus
 * @typedef {{ now: string, interval_seconds: number, jobs: JobsStatus | null, notices: Notice[],
 *   consumers: Consumer[] }} Overview
 * @typedef {{ name: string, address: string, mode: string, guarantee: string, reason: string | null }} Guarantee
 */

/**
 * @typedef {{ path: string, kind: string, required: boolean, secret: boolean, editable: boolean,
 *   description: string | null, choices: string[] | null, unit: "duration" | "size" | null }} Field
 * @typedef {{ type: string, title: string, editable?: boolean, source: boolean, target: boolean,
 *   source_noun: string | null, target_noun: string | null, is_path: boolean,
 *   fields?: Field[], source_options: Field[], target_options: Field[] }} Connector
 * @typedef {{ name: string, type: string, editable: boolean, settings: Settings, used_by: string[] }} Connection
 * @typedef {{ config: Config, types: Connector[], builtIn: Connector[], connections: Connection[] }} Catalog
 */

/**
 * @typedef {{ text: string | null, base64: string | null, headers: Record<string, string>,
 *   key: string | null, message_id: string | null }} Message
 * @typedef {{ name: string, path: string, kind: string, row_path: string | null, count: number,
 *   value: string | null, children: TreeNode[] }} TreeNode
 * @typedef {Rows & { origin: string, messages: Message[], row_count: number, rescued: number,
 *   rejections: { message: number, reason: string }[], tree: TreeNode | null,
 *   routes: string[], filtered: number, unknown_names: string | null,
 *   inferred: { columns: Column[] } | null }} Preview
 * @typedef {{ id: number, lane: string, reason: string, column: string | null, byte_offset: number | null,
 *   failed_at: string, received_at: string, message_id: string | null, size_bytes: number | null }} DeadLetter
 * @typedef {{ consumer: string, target: string, address: string, mode: string, is_encrypted: boolean, rows: number }} ChangeLog
 */

/**
 * @typedef {{ name: string, type: string, calls: string | null, retries: number, repeats: number | null,
 *   links: { when: string, to: string }[] }} Component
 * @typedef {{ name: string, idempotent: boolean, components: Component[] }} Job
 * @typedef {{ name: string, type: string, defaults: Record<string, string | null> }} Variable
 * @typedef {{ group: string, name: string, schedules_enabled: boolean, environments: string[],
 *   variables: Variable[], versions: { name: string, jobs: Job[] }[],
 *   problems: { version: string, error: string }[] }} Project
 * @typedef {{ group: string, project: string, version: string, environment: string, job: string }} JobCall
 * @typedef {JobCall & { cron: string, time_zone: string, next_run_at: string | null }} Schedule
 * @typedef {{ status: JobsStatus | null, projects: Project[], outdated: boolean, error: string | null,
 *   after_commits: (JobCall & { consumer: string, target: string })[] }} Jobs
 * @typedef {{ type: string, job: string, component: string, state: string, row_count: number,
 *   counts_rows: boolean, value: string | null, attempt: number | null,
 *   started_at: string, ended_at: string, message: string }} Task
 * @typedef {{ run_id: string, group: string, project: string, version: string, environment: string,
 *   job: string, variables: Record<string, string>, started_by: string, request_message_id: string | null,
 *   state: string, enqueued_at: string, started_at: string | null, ended_at: string | null,
 *   message: string | null, row_count: number, waits_because?: string | null, tasks?: Task[] }} Run
 */

export {};
