// Chat pages on the real clients. Each line of stdin is [page, method, ...args], and gets one line.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import {
  AbstractChat,
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  validateUIMessages,
} from "ai";

console.warn = console.error = () => {}; // Errors are reported in `view`.
const pause = () => new Promise((resolve) => setTimeout(resolve, 20));

class AgUi {
  constructor(url, headers, threadId) {
    this.agent = new HttpAgent({ url: url.replace("PROTOCOL", "ag-ui"), headers, threadId });
    this.resume = [];
  }
  run(parameters = {}) {
    Object.assign(this, { busy: true, error: null });
    const subscriber = {
      onRunErrorEvent: ({ event }) => void (this.error = event.message),
      onRunFinishedEvent: ({ event }) => void (this.run_ = event.result),
    };
    this.agent
      .runAgent(parameters, subscriber)
      .catch((error) => (this.error = error.message))
      .finally(() => (this.busy = false));
  }
  load() {
    this.run();
  }
  say(text, files = []) {
    const parts = files.map(([filename, mimeType, value]) => ({
      type: "document",
      source: { type: "data", value, mimeType },
      metadata: { filename },
    }));
    const content = files.length ? [{ type: "text", text }, ...parts] : text;
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    const open = this.agent.pendingInterrupts;
    this.run({ resume: open.map(({ id }) => ({ interruptId: id, status: "cancelled" })) });
  }
  respond(payload) {
    const { id } = this.agent.pendingInterrupts[this.resume.length];
    this.resume.push({ interruptId: id, status: "resolved", payload });
    if (this.resume.length === this.agent.pendingInterrupts.length)
      this.run({ resume: this.resume.splice(0) });
  }
  decide(approved, reason) {
    this.respond({ approved, reason });
  }
  answer(answer) {
    this.respond({ answer });
  }
  stop() {
    this.agent.abortRun();
  }
  retry() {
    this.run({ forwardedProps: { continue: true } });
  }
  view() {
    const [lines, files, { messages, pendingInterrupts }] = [[], [], this.agent];
    const text = (content) => {
      if (typeof content === "string") return content;
      files.push(...content.filter((p) => p.source?.type === "url").map((p) => p.source.value));
      return content[0].text;
    };
    for (const message of messages) {
      if (message.role !== "tool" && message.content)
        lines.push(`${message.role}: ${text(message.content)}`);
      for (const { id, function: f } of message.toolCalls ?? []) {
        const result = messages.find((each) => each.toolCallId === id);
        const outcome = result ? text(result.content).replace(/^rejected: .*/, "rejected") : "...";
        lines.push(`${f.name} ${f.arguments} -> ${outcome}`);
      }
    }
    const asks = pendingInterrupts.map((each) => each.message);
    return { lines, files, asks, busy: this.busy, error: this.error, run: this.run_ };
  }
}

const prepareSendMessagesRequest = ({ id, trigger, messages }) => ({
  body: { id, trigger, messages: messages.slice(-1) },
});

class Vercel {
  constructor(url, headers, id, lastOnly) {
    const [api, query] = url.replace("PROTOCOL", "vercel").split("?");
    Object.assign(this, { api, headers, id });
    const state = {
      status: "ready",
      messages: [],
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => state.messages.pop(),
      replaceMessage: (at, message) =>
        (state.messages = state.messages.with(at, structuredClone(message))),
      snapshot: structuredClone,
    };
    this.chat = new (class extends AbstractChat {})({
      id,
      state,
      transport: new DefaultChatTransport({
        api: query ? `${api}?${query}` : api,
        headers,
        ...(lastOnly && { prepareSendMessagesRequest }),
      }),
      sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    });
  }
  async load() {
    const response = await fetch(`${this.api}/${this.id}/messages`, { headers: this.headers });
    const messages = await response.json();
    this.chat.messages = messages.length ? await validateUIMessages({ messages }) : [];
    this.track(this.chat.resumeStream());
  }
  track(request) {
    this.busy = true;
    request.finally(() => (this.busy = false));
  }
  say(text, files = []) {
    files = files.map(([filename, mediaType, data]) => {
      return { type: "file", filename, mediaType, url: `data:${mediaType};base64,${data}` };
    });
    this.track(this.chat.sendMessage({ text, files }));
  }
  asked() {
    return (this.chat.lastMessage?.parts ?? []).filter((p) => p.state === "approval-requested");
  }
  async decide(approved, reason) {
    await this.chat.addToolApprovalResponse({ id: this.asked()[0].approval.id, approved, reason });
    await pause();
  }
  answer(text) {
    this.say(text);
  }
  stop() {
    return this.chat.stop();
  }
  retry() {
    this.track(this.chat.regenerate());
  }
  view() {
    const [lines, files, { messages, status, error, lastMessage }] = [[], [], this.chat];
    for (const { role, parts } of messages)
      for (const part of parts) {
        if (part.type === "text") lines.push(`${role}: ${part.text}`);
        if (part.type === "file" && !part.url.startsWith("data:")) files.push(part.url);
        if (!isToolUIPart(part)) continue;
        const output = typeof part.output === "object" ? JSON.stringify(part.output) : part.output;
        const denied = part.state === "output-denied" ? "rejected" : "...";
        const outcome = output ?? part.errorText ?? denied;
        lines.push(`${getToolName(part)} ${JSON.stringify(part.input)} -> ${outcome}`);
      }
    const asks = this.asked().map((part) => part.approval.requestReason);
    const busy = this.busy || ["submitted", "streaming"].includes(status);
    return { lines, files, asks, busy, error: error?.message ?? null, run: lastMessage?.metadata };
  }
}

const pages = {};
for await (const line of createInterface({ input: process.stdin })) {
  const [name, method, ...args] = JSON.parse(line);
  if (method === "open") pages[name] = new { "ag-ui": AgUi, vercel: Vercel }[args.shift()](...args);
  else await pages[name][method](...args);
  console.log(JSON.stringify(pages[name].view()));
}
