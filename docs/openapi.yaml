openapi: 3.1.0
info:
  title: Airlock's HTTP API
  version: "1"
  description: >
    What `airlock serve` answers. It is the part of E2B's API that docs/e2b.md lists. A field that is not
    named here is refused by its name, unless it is null, false or empty.
  license: { name: Apache-2.0, identifier: Apache-2.0 }
servers:
  - url: http://127.0.0.1:8787
security:
  - key: []
tags:
  - { name: control, description: "The control plane, also at api.DOMAIN. A key sees only its owner's things." }
  - name: sandbox
    description: >
      Inside one sandbox, which the host name 49983-ID.DOMAIN or the header E2b-Sandbox-Id names. Calls use
      the Connect protocol with JSON. The user is the name in a Basic Authorization header, and is `user`
      without one.
  - { name: volume, description: "One volume's contents. Each route needs that volume's token, and no key." }

paths:
  /sandboxes:
    get:
      tags: [control]
      summary: List running sandboxes
      parameters: [{ $ref: "#/components/parameters/metadata" }]
      responses:
        "200": { $ref: "#/components/responses/Sandboxes" }
        default: { $ref: "#/components/responses/Error" }
    post: &create
      tags: [control]
      summary: Create a sandbox from a template or a snapshot
      parameters:
        - { name: Idempotency-Key, in: header, schema: { type: string, maxLength: 255 }, description: A repeat gets the first sandbox. }
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/NewSandbox" } } } }
      responses:
        "201": { $ref: "#/components/responses/Sandbox" }
        default: { $ref: "#/components/responses/Error" }
  /v2/sandboxes:
    get:
      tags: [control]
      summary: List sandboxes, newest first
      parameters:
        - { $ref: "#/components/parameters/metadata" }
        - { name: state, in: query, schema: { type: string }, description: "running, paused, or both with a comma." }
        - { name: template, in: query, schema: { type: string } }
        - { name: startedAfter, in: query, schema: { type: string, format: date-time } }
        - { name: order, in: query, schema: { enum: [asc, desc] } }
        - { $ref: "#/components/parameters/limit" }
        - { $ref: "#/components/parameters/nextToken" }
      responses:
        "200": { $ref: "#/components/responses/Sandboxes" }
        default: { $ref: "#/components/responses/Error" }
    post: *create
  /sandboxes/{id}:
    parameters: &id [{ name: id, in: path, required: true, schema: { type: string } }]
    get:
      tags: [control]
      summary: Describe a sandbox
      responses:
        "200": { $ref: "#/components/responses/Sandbox" }
        default: { $ref: "#/components/responses/Error" }
    delete:
      tags: [control]
      summary: Kill a sandbox, and delete its disk
      responses: &done
        "204": { description: Done. }
        default: { $ref: "#/components/responses/Error" }
  /sandboxes/{id}/connect: &connect
    parameters: *id
    post:
      tags: [control]
      summary: Resume a sandbox if it is paused (201), and extend its timeout
      requestBody: &lifetime { content: { application/json: { schema: { $ref: "#/components/schemas/Lifetime" } } } }
      responses:
        "200": { $ref: "#/components/responses/Sandbox" }
        "201": { $ref: "#/components/responses/Sandbox" }
        default: { $ref: "#/components/responses/Error" }
  /v2/sandboxes/{id}/connect: *connect
  /sandboxes/{id}/resume:
    parameters: *id
    post:
      tags: [control]
      summary: As connect, but 409 if it runs already
      requestBody: *lifetime
      responses:
        "201": { $ref: "#/components/responses/Sandbox" }
        default: { $ref: "#/components/responses/Error" }
  /sandboxes/{id}/pause:
    parameters: *id
    post: { tags: [control], summary: "Pause a sandbox; 409 if it is paused", requestBody: *lifetime, responses: *done }
  /sandboxes/{id}/timeout:
    parameters: *id
    post: { tags: [control], summary: Set the time that is left, requestBody: *lifetime, responses: *done }
  /sandboxes/{id}/refreshes:
    parameters: *id
    post: { tags: [control], summary: Extend the time that is left, requestBody: *lifetime, responses: *done }
  /sandboxes/{id}/paused-retention:
    parameters: *id
    put: { tags: [control], summary: Set how long it may stay paused, requestBody: *lifetime, responses: *done }
  /sandboxes/{id}/fork:
    parameters: *id
    post:
      tags: [control]
      summary: Copy a running sandbox with its memory; all of the copies are made, or none
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                count: { type: integer, minimum: 1, maximum: 256, default: 1 }
                timeout: { $ref: "#/components/schemas/Seconds" }
      responses:
        "201":
          description: The copies.
          content:
            application/json:
              schema:
                type: array
                items: { required: [sandbox], properties: { sandbox: { $ref: "#/components/schemas/Sandbox" } } }
        default: { $ref: "#/components/responses/Error" }
  /sandboxes/{id}/network:
    parameters: *id
    put:
      tags: [control]
      summary: Replace all of its network rules
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/Network" } } } }
      responses: *done
  /sandboxes/{id}/metrics:
    parameters: *id
    get:
      tags: [control]
      summary: Its samples, oldest first; the last is taken now if it runs and the interval includes the present
      parameters:
        - { name: start, in: query, schema: { type: integer }, description: In Unix seconds. }
        - { name: end, in: query, schema: { type: integer }, description: In Unix seconds. }
      responses:
        "200":
          description: The samples.
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Sample" } } } }
        default: { $ref: "#/components/responses/Error" }
  /sandboxes/metrics:
    get:
      tags: [control]
      summary: The latest sample of each of up to 100 sandboxes, if it runs
      parameters:
        - { name: sandbox_ids, in: query, required: true, schema: { type: string }, description: With commas. }
      responses:
        "200":
          description: The samples, by the sandbox's id.
          content:
            application/json:
              schema:
                required: [sandboxes]
                properties: { sandboxes: { additionalProperties: { $ref: "#/components/schemas/Sample" } } }
        default: { $ref: "#/components/responses/Error" }
  /sandboxes/{id}/logs:
    parameters: *id
    get:
      tags: [control]
      summary: Its history, oldest first, also after it is gone
      parameters:
        - { name: start, in: query, schema: { type: integer }, description: In Unix milliseconds. }
        - &entries { name: limit, in: query, schema: { type: integer, maximum: 1000, default: 1000 } }
      responses:
        "200":
          description: The entries, twice. Each `line` is JSON.
          content:
            application/json:
              schema:
                required: [logs, logEntries]
                properties:
                  logs: { type: array, items: { required: [timestamp, line] } }
                  logEntries: { $ref: "#/components/schemas/LogEntries" }
        default: { $ref: "#/components/responses/Error" }
  /v2/sandboxes/{id}/logs:
    parameters: *id
    get:
      tags: [control]
      summary: Its history, also after it is gone
      parameters:
        - &cursor { name: cursor, in: query, schema: { type: integer }, description: "The first Unix millisecond, in either direction." }
        - { name: direction, in: query, schema: { enum: [forward, backward], default: backward } }
        - &level { name: level, in: query, schema: { enum: [debug, info, warn, error] }, description: The lowest that is wanted. }
        - { name: search, in: query, schema: { type: string }, description: Text that the message must hold. }
        - *entries
      responses: &logs
        "200":
          description: The entries.
          content:
            application/json:
              schema: { required: [logs], properties: { logs: { $ref: "#/components/schemas/LogEntries" } } }
        default: { $ref: "#/components/responses/Error" }
  /sandboxes/{id}/snapshots:
    parameters: *id
    post:
      tags: [control]
      summary: Save its memory and disk as a snapshot, whose id works as a template
      requestBody: { content: { application/json: { schema: { properties: { name: { type: string } } } } } }
      responses:
        "201":
          description: The snapshot.
          content: { application/json: { schema: { $ref: "#/components/schemas/Snapshot" } } }
        default: { $ref: "#/components/responses/Error" }
  /snapshots:
    get:
      tags: [control]
      summary: List snapshots
      parameters:
        - { name: sandboxID, in: query, schema: { type: string } }
        - { name: name, in: query, schema: { type: string } }
        - { $ref: "#/components/parameters/limit" }
        - { $ref: "#/components/parameters/nextToken" }
      responses:
        "200":
          description: A page.
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Snapshot" } } } }
        default: { $ref: "#/components/responses/Error" }
  /secrets:
    get:
      tags: [control]
      summary: List secrets, without their values
      parameters: [{ $ref: "#/components/parameters/limit" }, { $ref: "#/components/parameters/nextToken" }]
      responses:
        "200":
          description: A page.
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Secret" } } } }
        default: { $ref: "#/components/responses/Error" }
    post:
      tags: [control]
      summary: Store a secret
      requestBody: &secret { content: { application/json: { schema: { $ref: "#/components/schemas/NewSecret" } } } }
      responses:
        "201": { $ref: "#/components/responses/Secret" }
        default: { $ref: "#/components/responses/Error" }
  /secrets/{id}:
    parameters: *id
    get:
      tags: [control]
      summary: Describe a secret, by its id or its name
      parameters: [{ name: includePlaceholder, in: query, schema: { type: boolean, default: true } }]
      responses: &described
        "200": { $ref: "#/components/responses/Secret" }
        default: { $ref: "#/components/responses/Error" }
    post: { tags: [control], summary: Replace its value, requestBody: *secret, responses: *described }
    delete: { tags: [control], summary: Remove a secret, responses: *done }
  /volumes:
    get:
      tags: [control]
      summary: List volumes
      responses:
        "200":
          description: All of them, without their tokens.
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Volume" } } } }
        default: { $ref: "#/components/responses/Error" }
    post:
      tags: [control]
      summary: Make a volume
      requestBody:
        content: { application/json: { schema: { required: [name], properties: { name: { pattern: "^[a-zA-Z0-9_-]{1,128}$" } } } } }
      responses:
        "201": { $ref: "#/components/responses/Volume" }
        default: { $ref: "#/components/responses/Error" }
  /volumes/{id}:
    parameters: *id
    get:
      tags: [control]
      summary: Describe a volume
      responses:
        "200": { $ref: "#/components/responses/Volume" }
        default: { $ref: "#/components/responses/Error" }
    delete: { tags: [control], summary: Remove a volume and its files, responses: *done }
  /volumecontent/{id}/path:
    parameters: &inVolume
      - { name: id, in: path, required: true, schema: { type: string } }
      - { name: path, in: query, required: true, schema: { type: string } }
    get:
      tags: [volume]
      summary: Describe a file, a folder or a link
      security: &volumeToken [{ volumeToken: [] }]
      responses: &volumeEntry
        "200": { $ref: "#/components/responses/VolumeEntry" }
        default: { $ref: "#/components/responses/Error" }
    patch:
      tags: [volume]
      summary: Change its owner or mode
      security: *volumeToken
      requestBody:
        content: { application/json: { schema: { properties: { uid: { type: integer }, gid: { type: integer }, mode: { type: integer } } } } }
      responses: *volumeEntry
    delete: { tags: [volume], summary: Remove it with all that is in it, security: *volumeToken, responses: *done }
  /volumecontent/{id}/dir:
    parameters: *inVolume
    get:
      tags: [volume]
      summary: List a folder
      security: *volumeToken
      parameters: [{ name: depth, in: query, schema: { type: integer, minimum: 1, maximum: 10, default: 1 } }]
      responses:
        "200":
          description: Its entries, by path.
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/VolumeEntry" } } } }
        default: { $ref: "#/components/responses/Error" }
    post:
      tags: [volume]
      summary: Make a folder
      security: *volumeToken
      parameters: &newEntry
        - { name: uid, in: query, schema: { type: integer, default: 9090 } }
        - { name: gid, in: query, schema: { type: integer, default: 9090 } }
        - { name: mode, in: query, schema: { type: integer }, description: "In decimal. The default lets everyone write." }
        - { name: force, in: query, schema: { type: boolean }, description: "Make missing parents, and replace a file." }
      responses: &madeEntry
        "201": { $ref: "#/components/responses/VolumeEntry" }
        default: { $ref: "#/components/responses/Error" }
  /volumecontent/{id}/file:
    parameters: *inVolume
    get:
      tags: [volume]
      summary: Read a file
      security: *volumeToken
      responses:
        "200": { description: Its bytes., content: { application/octet-stream: {} } }
        default: { $ref: "#/components/responses/Error" }
    put:
      tags: [volume]
      summary: Write a file
      security: *volumeToken
      parameters: *newEntry
      requestBody: { content: { application/octet-stream: {} } }
      responses: *madeEntry
  /templates:
    get:
      tags: [control]
      summary: List the owner's templates, by name
      responses: &templates
        "200":
          description: The templates.
          content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Template" } } } }
        default: { $ref: "#/components/responses/Error" }
  /v2/templates:
    get:
      tags: [control]
      summary: List the owner's templates, newest first
      parameters: &paged [{ $ref: "#/components/parameters/limit" }, { $ref: "#/components/parameters/nextToken" }]
      responses: *templates
  /v2/templates/{id}:
    parameters: *id
    get:
      tags: [control]
      summary: Describe a template
      responses:
        "200":
          description: The template, with the build that its default tag points at, if any.
          content:
            application/json:
              schema:
                allOf: [{ $ref: "#/components/schemas/Template" }]
                properties: { defaultBuild: { $ref: "#/components/schemas/Build" } }
        default: { $ref: "#/components/responses/Error" }
    patch: &publish
      tags: [control]
      summary: Let every key start sandboxes from a template, as OWNER/NAME, or stop that
      requestBody: { content: { application/json: { schema: { properties: { public: { type: boolean } } } } } }
      responses:
        "200": { description: That name., content: { application/json: { schema: { required: [names] } } } }
        default: { $ref: "#/components/responses/Error" }
  /templates/{id}/builds:
    parameters: *id
    get:
      tags: [control]
      summary: List a template's builds, newest first
      parameters:
        - { name: statuses, in: query, schema: { type: string }, description: With commas. }
        - { name: tags, in: query, schema: { type: string }, description: With commas. }
        - { $ref: "#/components/parameters/limit" }
        - { $ref: "#/components/parameters/nextToken" }
      responses:
        "200":
          description: A page.
          content: { application/json: { schema: &builds { type: array, items: { $ref: "#/components/schemas/Build" } } } }
        default: { $ref: "#/components/responses/Error" }
  /templates/{id}:
    parameters: *id
    get:
      tags: [control]
      summary: Describe a template, with a page of its builds
      parameters: *paged
      responses:
        "200":
          description: The template.
          content:
            application/json:
              schema:
                allOf: [{ $ref: "#/components/schemas/Template" }]
                required: [builds]
                properties: { builds: *builds }
        default: { $ref: "#/components/responses/Error" }
    patch: *publish
    delete: { tags: [control], summary: "Remove a snapshot, or a template with all its tags", responses: *done }
  /templates/aliases/{alias}:
    parameters: [{ name: alias, in: path, required: true, schema: { type: string } }]
    get:
      tags: [control]
      summary: Find a template or a snapshot by name
      responses:
        "200":
          description: It exists.
          content:
            application/json:
              schema:
                required: [templateID, public]
                properties: { templateID: { type: string }, public: { type: boolean } }
        default: { $ref: "#/components/responses/Error" }
  /templates/tags:
    post:
      tags: [control]
      summary: Point tags at the build that `target` names
      requestBody: &tagging
        content:
          application/json:
            schema:
              required: [target, tags]
              properties: { target: { type: string }, tags: { $ref: "#/components/schemas/Strings" } }
      responses:
        "201": { description: "The tags, and the buildID." }
        default: { $ref: "#/components/responses/Error" }
    delete: { tags: [control], summary: Remove tags, requestBody: *tagging, responses: *done }
  /templates/{id}/tags:
    parameters: *id
    get:
      tags: [control]
      summary: List a template's tags
      responses:
        "200":
          description: The tags.
          content: { application/json: { schema: { type: array, items: { required: [tag, buildID, createdAt] } } } }
        default: { $ref: "#/components/responses/Error" }
  /v3/templates:
    post:
      tags: [control]
      summary: Request a build
      requestBody:
        content:
          application/json:
            schema:
              properties:
                name: { type: string, description: NAME or NAME:TAG. }
                tags: { $ref: "#/components/schemas/Strings" }
                cpuCount: { type: integer }
                memoryMB: { type: integer }
                maxCpuCount: { type: integer }
                maxMemoryMB: { type: integer }
                minFreeDiskMb: { type: integer }
      responses:
        "202":
          description: The build waits to be started.
          content: { application/json: { schema: { required: [templateID, buildID, names, tags] } } }
        default: { $ref: "#/components/responses/Error" }
  /templates/{id}/files/{hash}:
    parameters:
      - { name: id, in: path, required: true, schema: { type: string } }
      - { name: hash, in: path, required: true, schema: { type: string, pattern: "^[A-Za-z0-9]{1,128}$" } }
    get:
      tags: [control]
      summary: Get a URL, good for an hour, that takes the files of a COPY step
      responses:
        "201":
          description: The URL, and whether the files are here already.
          content: { application/json: { schema: { required: [present, url] } } }
        default: { $ref: "#/components/responses/Error" }
    put:
      tags: [control]
      summary: Upload a tar archive, plain or gzipped, to that URL
      security: [{ signature: [] }]
      requestBody: { content: { application/octet-stream: {} } }
      responses:
        "200": { description: Stored. }
        default: { $ref: "#/components/responses/Error" }
  /v2/templates/{id}/builds/{build}:
    parameters: &build
      - { name: id, in: path, required: true, schema: { type: string } }
      - { name: build, in: path, required: true, schema: { type: string, format: uuid } }
    post:
      tags: [control]
      summary: Start a build
      requestBody: { content: { application/json: { schema: { $ref: "#/components/schemas/Plan" } } } }
      responses:
        "202": { description: "It has started, or is queued." }
        default: { $ref: "#/components/responses/Error" }
  /templates/{id}/builds/{build}/status:
    parameters: *build
    get:
      tags: [control]
      summary: Poll a build
      parameters:
        - { name: logsOffset, in: query, schema: { type: integer } }
        - { $ref: "#/components/parameters/limit" }
      responses:
        "200":
          description: Its state, and its log from the offset.
          content:
            application/json:
              schema:
                required: [templateID, buildID, status, logs, logEntries]
                properties: { status: { $ref: "#/components/schemas/BuildStatus" } }
        default: { $ref: "#/components/responses/Error" }
  /templates/{id}/builds/{build}/logs:
    parameters: *build
    get:
      tags: [control]
      summary: A build's log, which is empty after a restart
      parameters:
        - *cursor
        - { name: direction, in: query, schema: { enum: [forward, backward], default: forward } }
        - *level
        - { $ref: "#/components/parameters/limit" }
      responses: *logs

  /health:
    get: { tags: [sandbox], summary: Whether the sandbox runs, security: &token [{ token: [] }], responses: *done }
  /files:
    parameters:
      - { name: path, in: query, schema: { type: string }, description: A relative one starts at the user's home. }
      - { name: username, in: query, schema: { type: string } }
      - { name: signature_expiration, in: query, schema: { type: integer }, description: In Unix seconds. }
    get:
      tags: [sandbox]
      summary: Download a file
      security: &signed [{ token: [] }, { signature: [] }]
      responses:
        "200": { description: Its bytes., content: { application/octet-stream: {} } }
        default: { $ref: "#/components/responses/Error" }
    post:
      tags: [sandbox]
      summary: Upload files, gzipped or not; X-Metadata-* headers are kept with them
      security: *signed
      requestBody: { content: { application/octet-stream: {}, multipart/form-data: {} } }
      responses:
        "200": { description: "The name, type, path and metadata of each." }
        default: { $ref: "#/components/responses/Error" }
  /process.Process/Start:
    post:
      <<: &stream
        tags: [sandbox]
        security: *token
        responses:
          "200":
            description: Frames of a flag byte (2 marks the last), a big-endian u32 length, and JSON.
            content: { application/connect+json: {} }
          default: { $ref: "#/components/responses/Error" }
      summary: Start a process, and stream its start, data, keepalive and end events
      requestBody: { content: { application/connect+json: { schema: { $ref: "#/components/schemas/Start" } } } }
  /process.Process/Connect:
    post:
      <<: *stream
      summary: Stream the events of a process that was started earlier
      requestBody: { content: { application/connect+json: { schema: { $ref: "#/components/schemas/About" } } } }
  /process.Process/StreamInput:
    post:
      <<: *stream
      summary: Write to a process; the frames are one `start` with the process, then `data` with each input
      requestBody: { content: { application/connect+json: {} } }
  /process.Process/List:
    post:
      <<: &unary
        tags: [sandbox]
        security: *token
        responses:
          "200": { description: The result., content: { application/json: { schema: { type: object } } } }
          default: { $ref: "#/components/responses/Error" }
      summary: List the running `processes`
  /process.Process/SendInput:
    post:
      <<: *unary
      summary: Write to a process's stdin or terminal
      requestBody: &about { content: { application/json: { schema: { $ref: "#/components/schemas/About" } } } }
  /process.Process/CloseStdin:
    post: { <<: *unary, summary: End a process's stdin, requestBody: *about }
  /process.Process/SendSignal:
    post: { <<: *unary, summary: Signal a process, requestBody: *about }
  /process.Process/Update:
    post: { <<: *unary, summary: Resize a process's terminal, requestBody: *about }
  /filesystem.Filesystem/Stat:
    post:
      <<: *unary
      summary: Give a path's `entry`
      requestBody: &place { content: { application/json: { schema: { $ref: "#/components/schemas/Place" } } } }
  /filesystem.Filesystem/ListDir:
    post: { <<: *unary, summary: Give a folder's `entries`, requestBody: *place }
  /filesystem.Filesystem/MakeDir:
    post: { <<: *unary, summary: Make a folder and its parents, requestBody: *place }
  /filesystem.Filesystem/Move:
    post: { <<: *unary, summary: Move `source` to `destination`, requestBody: *place }
  /filesystem.Filesystem/Remove:
    post: { <<: *unary, summary: Remove a path if it exists, requestBody: *place }
  /filesystem.Filesystem/WatchDir:
    post:
      <<: *stream
      summary: Stream a folder's changes
      requestBody: { content: { application/connect+json: { schema: { $ref: "#/components/schemas/Place" } } } }
  /filesystem.Filesystem/CreateWatcher:
    post: { <<: *unary, summary: Watch a folder and give a `watcherId`, requestBody: *place }
  /filesystem.Filesystem/GetWatcherEvents:
    post: { <<: *unary, summary: Give a watcher's `events` so far, requestBody: *place }
  /filesystem.Filesystem/RemoveWatcher:
    post: { <<: *unary, summary: End a watcher, requestBody: *place }

components:
  securitySchemes:
    key: { type: apiKey, in: header, name: X-API-Key, description: From `airlock key create`. }
    token: { type: apiKey, in: header, name: X-Access-Token, description: The sandbox's envdAccessToken. }
    volumeToken: { type: http, scheme: bearer, description: The volume's token. }
    signature: { type: apiKey, in: query, name: signature, description: Part of a signed URL. }
  parameters:
    metadata: { name: metadata, in: query, schema: { type: string }, description: "KEY=VALUE pairs, as a query of their own." }
    limit: { name: limit, in: query, schema: { type: integer, maximum: 100, default: 100 } }
    nextToken: { name: nextToken, in: query, schema: { type: string }, description: The last page's X-Next-Token header. }
  responses:
    Error:
      description: A refusal. Connect calls and volumes' contents give the code as a word. A quota or a rate gives a 429.
      headers:
        Should-Retry: { schema: { type: boolean }, description: Whether waiting may help. }
        Retry-After: { schema: { type: integer }, description: "The seconds to wait, if it may." }
      content:
        application/json:
          schema:
            required: [code, message]
            properties: { code: { type: [integer, string] }, message: { type: string } }
    Sandbox:
      description: The sandbox, with its tokens.
      content: { application/json: { schema: { $ref: "#/components/schemas/Sandbox" } } }
    Sandboxes:
      description: The sandboxes, without their tokens.
      content: { application/json: { schema: { type: array, items: { $ref: "#/components/schemas/Summary" } } } }
    Secret:
      description: The secret, without its value.
      content: { application/json: { schema: { $ref: "#/components/schemas/Secret" } } }
    Volume:
      description: The volume, with its token.
      content: { application/json: { schema: { $ref: "#/components/schemas/Volume", required: [token] } } }
    VolumeEntry:
      description: What is at the path.
      content: { application/json: { schema: { $ref: "#/components/schemas/VolumeEntry" } } }
  schemas:
    Seconds: { type: integer, minimum: 0 }
    Strings: { type: array, items: { type: string } }
    Pairs: { type: object, additionalProperties: { type: string } }
    Time: { type: string, format: date-time }
    Volume:
      required: [volumeID, name]
      properties: { volumeID: { type: string }, name: { type: string }, token: { type: string }, domain: { type: string } }
    VolumeMounts:
      type: array
      items: { required: [name, path], properties: { name: { type: string }, path: { type: string } } }
    VolumeEntry:
      required: [name, path, type, size, mode, uid, gid, atime, mtime, ctime]
      properties:
        type: { enum: [file, directory, symlink, unknown] }
        target: { type: string, description: Where a link points. }
    NewSandbox:
      type: object
      properties:
        templateID: { type: string, default: base }
        timeout: { $ref: "#/components/schemas/Seconds", default: 300 }
        cpuCount: { type: integer }
        memoryMB: { type: integer }
        autoPause: { type: boolean, description: "At the timeout it is paused, and not killed." }
        autoPauseMemory: { type: boolean, default: true }
        autoResume: { properties: { enabled: { type: boolean } } }
        pausedRetentionSeconds: { $ref: "#/components/schemas/Seconds" }
        allow_internet_access: { type: boolean, default: true }
        network: { $ref: "#/components/schemas/Network" }
        metadata: { $ref: "#/components/schemas/Pairs" }
        envVars: { $ref: "#/components/schemas/Pairs" }
        volumeMounts: { $ref: "#/components/schemas/VolumeMounts" }
        secure: { type: boolean, description: A token is needed either way. }
    Lifetime:
      type: object
      properties:
        timeout: { $ref: "#/components/schemas/Seconds" }
        memory: { type: boolean, default: true, description: Otherwise only the disk is kept or used. }
        requireHealthyGuest: { type: boolean, description: A pause gets a 503 if the guest does not answer. }
        pausedRetentionSeconds: { $ref: "#/components/schemas/Seconds" }
    Network:
      type: object
      properties:
        allowOut: { $ref: "#/components/schemas/Strings" }
        denyOut: { $ref: "#/components/schemas/Strings" }
        allowPublicTraffic: { type: boolean, description: "The default is false, unless config.toml sets e2b.public_ports." }
        maskRequestHost: { type: string }
        rules:
          description: By host. A header's value may name one secret, as ${e2b.secrets.NAME}.
          additionalProperties:
            type: array
            items: { properties: { transform: { properties: { headers: { $ref: "#/components/schemas/Pairs" } } } } }
    Summary:
      type: object
      required: [sandboxID, templateID, clientID, envdVersion, state, startedAt, endAt, cpuCount, memoryMB, diskSizeMB]
      properties:
        sandboxID: { type: string }
        templateID: { type: string }
        clientID: { type: string, description: "In a cluster, the node that holds it." }
        lost: { type: boolean, description: "Its VM or its node has died." }
        envdVersion: { type: string }
        state: { enum: [running, paused] }
        startedAt: { $ref: "#/components/schemas/Time" }
        endAt: { $ref: "#/components/schemas/Time" }
        expiresAt: { type: [string, "null"], format: date-time }
        pausedRetentionSeconds: { type: [integer, "null"] }
        cpuCount: { type: integer }
        memoryMB: { type: integer }
        diskSizeMB: { type: integer }
        metadata: { $ref: "#/components/schemas/Pairs" }
        volumeMounts: { $ref: "#/components/schemas/VolumeMounts" }
    Sandbox:
      allOf: [{ $ref: "#/components/schemas/Summary" }]
      required: [domain, envdAccessToken, trafficAccessToken, network, lifecycle]
      properties:
        domain: { type: string }
        envdAccessToken: { type: string }
        trafficAccessToken: { type: string, description: "Opens its ports, as E2B-Traffic-Access-Token." }
        network: { $ref: "#/components/schemas/Network" }
        lifecycle: { properties: { autoResume: { type: boolean }, onTimeout: { enum: [pause, kill] } } }
    Sample:
      required: [timestamp, timestampUnix, cpuCount, cpuUsedPct, memUsed, memTotal, memCache, diskUsed, diskTotal]
    Snapshot:
      required: [snapshotID, names]
      properties: { snapshotID: { type: string }, names: { $ref: "#/components/schemas/Strings" } }
    NewSecret:
      required: [value]
      properties:
        name: { type: string }
        value: { type: string, writeOnly: true }
        metadata: { $ref: "#/components/schemas/Pairs" }
    Secret:
      required: [secretID, name, currentVersion, metadata, createdAt, updatedAt]
      not: { required: [value] }
    Template:
      required: [templateID, buildID, names, public, cpuCount, memoryMB, diskSizeMB, createdAt, buildCount, buildStatus]
      properties: { buildStatus: { $ref: "#/components/schemas/BuildStatus" } }
    BuildStatus: { enum: [waiting, building, ready, error], description: A queued build is `building`. }
    Build:
      required: [buildID, status, tags, cpuCount, memoryMB, diskSizeMB, createdAt, updatedAt]
      properties:
        status: { $ref: "#/components/schemas/BuildStatus" }
        finishedAt: { $ref: "#/components/schemas/Time" }
    LogEntries:
      type: array
      items:
        required: [timestamp, level, message]
        properties:
          level: { enum: [info, warn, error] }
          fields: { description: "For a sandbox: `logger` is the entry's kind, and `reportedBy` is host or guest." }
    Plan:
      type: object
      properties:
        fromImage: { type: string }
        fromTemplate: { type: string }
        fromImageRegistry:
          properties: { type: { const: registry }, username: { type: string }, password: { type: string } }
        force: { type: boolean }
        startCmd: { type: string }
        readyCmd: { type: string }
        steps:
          type: array
          items:
            properties:
              type: { enum: [RUN, COPY, ENV, ARG, WORKDIR, USER] }
              args: { $ref: "#/components/schemas/Strings" }
              filesHash: { type: string }
              force: { type: boolean }
    Terminal:
      properties: { size: { properties: { rows: { type: integer }, cols: { type: integer } } } }
    Start:
      properties:
        process:
          required: [cmd]
          properties:
            cmd: { type: string }
            args: { $ref: "#/components/schemas/Strings" }
            envs: { $ref: "#/components/schemas/Pairs" }
            cwd: { type: string }
        pty: { $ref: "#/components/schemas/Terminal" }
        tag: { type: string }
        stdin: { type: boolean, default: true }
    About:
      properties:
        process: { properties: { pid: { type: integer }, tag: { type: string } } }
        input: { description: "Base64, under `stdin` or `pty`.", $ref: "#/components/schemas/Pairs" }
        signal: { enum: [SIGNAL_SIGKILL, SIGNAL_SIGTERM] }
        pty: { $ref: "#/components/schemas/Terminal" }
    Place:
      properties:
        path: { type: string }
        source: { type: string }
        destination: { type: string }
        depth: { type: integer, default: 1 }
        recursive: { type: boolean }
        includeEntry: { type: boolean }
        watcherId: { type: string }
