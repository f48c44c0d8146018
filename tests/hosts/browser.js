// node browser.js CHROMIUM URL STEPS: use the page as a person would. Prints what it shows after each of the JSON steps.
import { copyFile, rm } from "node:fs/promises";
import { chromium } from "playwright-core";

const [executablePath, url, steps] = process.argv.slice(2);
const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];
const browser = await chromium.launch({ executablePath, args: quiet });
const system = await browser.newBrowserCDPSession();

function watch() {
  const seen = (window.seen = { progress: false, shares: [], updates: 0 });
  const [bar, answer] = ["progress", "answer"].map((id) => document.getElementById(id));
  new MutationObserver(() => (seen.progress ||= !bar.hidden)).observe(bar, { attributes: true });
  new MutationObserver(() => seen.shares.push(bar.value)).observe(bar, { attributeFilter: ["value"] });
  new MutationObserver(() => seen.updates++).observe(answer, { childList: true });
}

function look() {
  const [status, answer] = ["status", "answer"].map((id) => document.getElementById(id));
  document.body.style.background = "Canvas";
  const colours = [getComputedStyle(status).color, getComputedStyle(document.body).backgroundColor];
  const { scrollWidth, clientWidth } = document.documentElement;
  const ids = JSON.parse(answer.dataset.ids ?? "[]");
  const page = { colours, overflow: scrollWidth - clientWidth, focus: document.activeElement.id };
  return { status: status.textContent, text: answer.textContent, ids, ...page, ...window.seen };
}

/** Seconds that the processes of pages and their workers have run. */
async function processorTime() {
  const { processInfo } = await system.send("SystemInfo.getProcessInfo");
  return processInfo.reduce((sum, { type, cpuTime }) => sum + (type === "renderer" ? cpuTime : 0), 0);
}

try {
  const page = await browser.newPage({ viewport: { width: 800, height: 620 } });
  page.on("pageerror", (error) => console.error(error));
  await page.goto(url);
  await page.evaluate(watch);
  const shown = [];
  for (const step of JSON.parse(steps)) {
    await page.evaluate(() => (window.seen.shares = []));
    const spent = await processorTime();
    if (step.replace) await copyFile(step.with, step.replace);
    if (step.remove) await rm(step.remove);
    if (step.focus) await page.focus(step.focus);
    if (step.width) await page.setViewportSize({ width: step.width, height: 620 });
    if (step.scheme) await page.emulateMedia({ colorScheme: step.scheme });
    if (step.pick) await page.setInputFiles("#files", step.pick);
    if (step.length) await page.fill("#length", String(step.length));
    if (step.prompt) {
      await page.fill("#prompt", step.prompt.repeat(step.times ?? 1));
      await (step.keys ? page.focus("#generate") : page.click("#generate"));
    }
    for (const key of step.keys ?? []) await page.keyboard.press(key);
    if (step.stopAfter) {
      await page.waitForTimeout(step.stopAfter);
      await page.click("#stop");
    }
    const started = Date.now();
    await page.locator("#files:enabled").waitFor({ timeout: 240_000 });
    const times = { seconds: (Date.now() - started) / 1000, processorSeconds: (await processorTime()) - spent };
    shown.push({ ...times, ...(await page.evaluate(look)) });
    if (step.screenshot) await page.screenshot({ path: step.screenshot });
  }
  console.log(JSON.stringify(shown));
} finally {
  await browser.close();
}
