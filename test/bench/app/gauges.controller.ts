import { Session } from 'node:inspector/promises';
import { GCProfiler, getHeapSpaceStatistics } from 'node:v8';
import { Controller, Post } from '@nestjs/common';

const oldSpace = () =>
  getHeapSpaceStatistics().find((space) => space.space_name === 'old_space').space_used_size;

const oldSpaceAt = ({ heapSpaceStatistics }) =>
  heapSpaceStatistics.find((space) => space.spaceName === 'old_space').spaceUsedSize;

/** Lets the benchmark look inside the app's process. */
@Controller()
export class GaugesController {
  private readonly inspector = new Session();
  private start;

  @Post('usage/start')
  startUsage() {
    this.start = { cpu: process.cpuUsage(), bytes: oldSpace(), collections: new GCProfiler() };
    this.start.collections.start();
    return {};
  }

  /** Bytes that reach V8's old space are the costly garbage, and their count repeats under any load. */
  @Post('usage/stop')
  stopUsage() {
    const { cpu, bytes, collections } = this.start;
    const { user, system } = process.cpuUsage(cpu);
    let promotedBytes = oldSpace() - bytes;
    for (const { beforeGC, afterGC } of collections.stop().statistics)
      promotedBytes += Math.max(0, oldSpaceAt(beforeGC) - oldSpaceAt(afterGC));
    return { appMicros: user + system, promotedBytes };
  }

  @Post('memory')
  memory() {
    // The second collection frees the buffers that the first found dead.
    globalThis.gc();
    globalThis.gc();
    const { heapUsed, external, rss } = process.memoryUsage();
    return { live: heapUsed + external, rss };
  }

  @Post('profile/start')
  async startProfile() {
    this.inspector.connect();
    await this.inspector.post('Profiler.enable');
    return this.inspector.post('Profiler.start');
  }

  @Post('profile/stop')
  async stopProfile() {
    const { profile } = await this.inspector.post('Profiler.stop');
    this.inspector.disconnect();
    return profile;
  }
}
