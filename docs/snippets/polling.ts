import {
  Controller,
  Get,
  HttpCode,
  NotFoundException,
  type OnModuleInit,
  Param,
  ParseUUIDPipe,
  Post,
  Req,
  Res,
} from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { Idempotent } from 'nestjs-idempotency-keys';
import PgBoss from 'pg-boss';
import { Column, Entity, PrimaryGeneratedColumn, Repository } from 'typeorm';
import { JobQueue } from './job-queue.js';

interface SignedIn {
  user: { id: string };
}

interface Response {
  header(name: string, value: string): unknown;
}

export abstract class ReportWriter {
  abstract write(ownerId: string): Promise<string>;
}

@Entity()
export class Report {
  @PrimaryGeneratedColumn('uuid') id!: string;
  @Column('text') ownerId!: string;
  @Column('text') status!: 'pending' | 'done' | 'failed';
  @Column('text', { nullable: true }) text!: string | null;
}

@Controller('reports')
export class ReportsController implements OnModuleInit {
  constructor(
    @InjectRepository(Report) private readonly reports: Repository<Report>,
    private readonly writer: ReportWriter,
    private readonly jobs: JobQueue,
    private readonly boss: PgBoss,
  ) {}

  @Post()
  @HttpCode(202)
  @Idempotent()
  async order(
    @Req() { user }: SignedIn,
    @Res({ passthrough: true }) response: Response,
  ): Promise<Partial<Report>> {
    const { id, status } = await this.reports.save({ ownerId: user.id, status: 'pending' });
    await this.jobs.add('reports', { id, ownerId: user.id });
    response.header('Location', `/reports/${id}`);
    return { id, status };
  }

  @Get(':id')
  async poll(@Req() { user }: SignedIn, @Param('id', ParseUUIDPipe) id: string): Promise<Report> {
    const report = await this.reports.findOneBy({ id, ownerId: user.id });
    if (!report) throw new NotFoundException();
    return report;
  }

  async onModuleInit(): Promise<void> {
    await this.jobs.work<{ id: string; ownerId: string }>('reports', async ({ id, ownerId }) => {
      const text = await this.writer.write(ownerId);
      await this.reports.update(id, { status: 'done', text });
    });
    await this.boss.work<{ id: string }>('reports-failed', async ([{ data }]) => {
      // The last attempt may have committed and then crashed, so only a pending report has failed.
      await this.reports.update({ id: data.id, status: 'pending' }, { status: 'failed' });
    });
  }
}
