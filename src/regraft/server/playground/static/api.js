// Calls the server's API, with the key that the user entered in this browser tab.

const API_KEY_STORAGE_KEY = "regraft-api-key";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function hasApiKey() {
  return sessionStorage.getItem(API_KEY_STORAGE_KEY) !== null;
}

export function setApiKey(apiKey) {
  sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
}

/** Send a GET request, or a POST request if there is a body. Throw `ApiError` unless it succeeds. */
async function sendRequest(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (hasApiKey()) {
    headers.Authorization = `Bearer ${sessionStorage.getItem(API_KEY_STORAGE_KEY)}`;
  }
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (!response.ok) {
    const details = await response.json().catch(() => null);
    throw new ApiError(details?.error?.message ?? `The server returned status ${response.status}.`, response.status);
  }
  return response;
}

export async function fetchJson(path, body, signal) {
  const response = await sendRequest(path, body, signal);
  return response.json();
}

/** Yield the choice of each chunk of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const response = await sendRequest("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) {
      throw new ApiError("The connection closed before the answer ended.");
    }
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") {
        return;
      }
      const chunk = JSON.parse(data);
      if (chunk.error) {
        throw new ApiError(chunk.error.message);
      }
      yield chunk.choices[0];
    }
  }
}
