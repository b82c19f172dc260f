import { Session } from 'node:inspector/promises';
import { Controller, Post } from '@nestjs/common';

/** Lets the benchmark look inside the app's process. */
@Controller()
export class GaugesController {
  private readonly inspector = new Session();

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

  @Post('pid')
  pid() {
    return process.pid;
  }
}
