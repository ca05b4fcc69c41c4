// Requests to the server, and the session that they carry.

const SESSION = "airlock.session";

/** This tells of "signed-out", and of "changed" after each action. */
export const events = new EventTarget();

class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export function nullIfGone(error) {
  if (error instanceof ApiError && error.status === 404) return null;
  throw error;
}

export const session = () => localStorage.getItem(SESSION);

/** @param {string} reason */
export function signOut(reason) {
  localStorage.removeItem(SESSION);
  events.dispatchEvent(new CustomEvent("signed-out", { detail: reason }));
}

/**
 * @param {string} path
 * @param {RequestInit} init
 */
export async function request(path, init = {}, sent = session()) {
  const headers = { authorization: `Bearer ${sent}`, "content-type": "application/json" };
  const response = await fetch(`/api${path}`, { ...init, headers }).catch(() => {
    throw new ApiError(
      0,
      "the server does not answer; see that `airlock console` or `airlock serve` still runs",
    );
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.message ?? `the server refused the request, with status ${response.status}`;
  if (response.status === 401 && sent && session() === sent) signOut(message);
  throw new ApiError(response.status, message);
}

/**
 * @param {string} path
 * @param {Record<string, string | number>} query
 */
export function withQuery(path, query) {
  const pairs = Object.entries(query).map(([name, value]) => [name, String(value)]);
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

/**
 * @template T
 * @param {string} path
 * @param {Record<string, string | number>} query
 * @param {AbortSignal} [signal] A slow request needs this, since a browser opens only six connections.
 * @returns {Promise<T>}
 */
export async function get(path, query = {}, signal) {
  return (await request(withQuery(path, query), { signal })).json();
}

/**
 * @template T
 * @param {string} path
 * @param {object} form
 * @returns {Promise<T>}
 */
export async function send(path, form = {}, method = "POST") {
  try {
    return await (await request(path, { method, body: JSON.stringify(form) })).json();
  } finally {
    events.dispatchEvent(new Event("changed"));
  }
}

/** @param {string} credential */
export async function signIn(credential) {
  const reply = await (
    await request("/session", { method: "POST" }, encodeURIComponent(credential.trim()))
  ).json();
  localStorage.setItem(SESSION, reply.session);
}

/**
 * Returns a sandbox's path, both in the API and in the page's own links.
 * @param {string} id
 */
export const sandboxPath = (id) => `/sandboxes/${encodeURIComponent(id)}`;
